"""Compare two checkpoints on disk, bit for bit."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing
from math import prod
from typing import Any

import numpy as np

from checkpoint_engine.cli.inspect import existing, table
from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.formats.delta import HEADER_BYTES, Change, TensorSpec, encode
from checkpoint_engine.layout.regions import Region, RegionView
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.deltas import spec_of
from checkpoint_engine.sources.files.reader import Reader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=existing, metavar="A", help="a checkpoint's file or folder")
    parser.add_argument("new", type=existing, metavar="B", help="the checkpoint to compare with A")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    # Unchecked, so that it can show where a damaged copy differs.
    with closing(Reader(args.old, verify=False)) as old, closing(Reader(args.new, verify=False)) as new:
        found = _compare(old, new)
    print(json.dumps(found, indent=1) if args.json else _text(found))
    return 0


def _compare(old: Reader, new: Reader) -> dict[str, Any]:
    before, after = _specs(old), _specs(new)
    kept = {
        name: 0 for name, spec in after.items() if before.get(name) == spec and old.extent(name) == new.extent(name)
    }

    def changes() -> Iterator[Change]:
        for number, name in enumerate(after):
            region, itemsize = new.extent(name), new.dtype_and_shape(name)[0].itemsize
            if not prod(region.size):
                continue
            was, now = _view(old, name, region) if name in kept else None, _view(new, name, region)
            for block in region.blocks(itemsize):
                change = Change(number, block, was.dense(block) if was else None, now.dense(block), itemsize)
                if change.old is not None:
                    element = f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}"
                    kept[name] += int(np.count_nonzero(change.old.view(element) != change.new.view(element)))
                yield change

    sizes = [HEADER_BYTES]
    sizes.append(len(encode(after, changes(), lambda group: sizes.append(len(group)))))
    values = [_values(old), _values(new)]
    return {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "reshaped": [name for name in after if name in before and name not in kept],
        "changed": {name: {"changed": n, "elements": prod(after[name].shape)} for name, n in kept.items() if n},
        "unchanged": sum(not count for count in kept.values()),
        "values": [path for path in values[0] | values[1] if values[0].get(path) != values[1].get(path)],
        "total_bytes": sum(prod(spec.shape) * new.dtype_and_shape(name)[0].itemsize for name, spec in after.items()),
        "delta_bytes": sum(sizes),
    }


def _specs(reader: Reader) -> dict[str, TensorSpec]:
    return {name: spec_of(first.kind) for name, (first, *_) in reader.pieces.items()}


def _view(reader: Reader, name: str, region: Region) -> RegionView:
    return RegionView.of(region, dense_bytes(reader.read(name, region)).numpy())


def _values(reader: Reader) -> dict[str, str]:
    """The checkpoint's non-tensor values by path, as JSON text so that a NaN equals itself."""
    state = {key: nesting.restore(node) for key, node in reader.index.outline.items()}
    return {
        path: json.dumps(nesting.outline(value, path, lambda name, _: name))
        for path, value in nesting.walk(state)
        if not isinstance(value, dict | list | tuple | nesting.TensorName)
    }


def _text(found: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [(how, name, "") for how in ("added", "removed") for name in found[how]]
    rows += [("reshaped", name, "another dtype or shape") for name in found["reshaped"]]
    rows += [
        ("changed", name, f"{n['changed']:,} of {n['elements']:,} elements") for name, n in found["changed"].items()
    ]
    rows += [("changed", path, "a value") for path in found["values"]]
    counts = ", ".join(f"{len(found[how]):,} {how}" for how in ("changed", "reshaped", "added", "removed"))
    share = f" ({found['delta_bytes'] / found['total_bytes']:.2%})" if found["total_bytes"] else ""
    return "\n".join(
        [
            *table(rows),
            f"tensors: {found['unchanged']:,} unchanged, {counts}",
            f"a delta would take {found['delta_bytes']:,} bytes, against {found['total_bytes']:,}{share}",
        ]
    )
