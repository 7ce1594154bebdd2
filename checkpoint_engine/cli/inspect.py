"""Show what a checkpoint on disk holds, and check its digests."""

import argparse
import json
from collections import Counter
from contextlib import ExitStack, closing
from math import prod
from pathlib import Path
from typing import Any

import xxhash

from checkpoint_engine.errors import SourceError, VerificationError
from checkpoint_engine.formats.saved import KEY, Saved
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.regions import blocks, common, whole
from checkpoint_engine.layout.tiling import Region
from checkpoint_engine.registry.applying import open_delta
from checkpoint_engine.sources.folder import find_saved, read_outline
from checkpoint_engine.sources.reader import Reader, as_bytes
from checkpoint_engine.sources.safetensors_file import OpenFile, read_index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=existing, help="a checkpoint's file or folder, or a delta's folder")
    parser.add_argument("--verify", action="store_true", help="check the digests that save wrote; exit 1 if any differ")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def existing(text: str) -> Path:
    if not text or not (path := Path(text).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"{text}: no such file or folder")
    return path


def run(args: argparse.Namespace) -> int:
    path, saved = args.path, find_saved(args.path)
    found = _of_delta(path, saved, args.verify) if saved and saved.base else _of_whole(path, args.verify)
    if args.verify and saved:
        for name, digest in saved.extra_files.items():
            if not (path / name).is_file() or xxhash.xxh3_64_hexdigest((path / name).read_bytes()) != digest:
                found["damaged"].append(name)
    found["total_bytes"] = sum(row["bytes"] for row in found["tensors"].values())
    print(json.dumps(found, indent=1) if args.json else _text(found))
    return 1 if found["damaged"] else 0


def _row(dtype: int, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dtype": dtypes.NAMES[dtype], "shape": list(shape), "bytes": prod(shape) * int(dtypes.ITEMSIZE[dtype])}


def _of_whole(path: Path, verify: bool) -> dict[str, Any]:
    with closing(Reader(path)) as reader:
        return {
            "version": reader.index.version,
            "base": None,
            "file_bytes": sum(file.nbytes for file in reader.files),
            "tensors": {name: _row(*pieces[0].kind[:2]) for name, pieces in reader.pieces.items()},
            "values": list(reader.index.outline),
            "damaged": [name for file in reader.files for name in _damaged(reader, file)] if verify else None,
        }


def _damaged(reader: Reader, file: OpenFile) -> list[str]:
    text = None if reader.index.version is None or file.path.suffix != ".safetensors" else _digests(file)
    if text is None:
        raise SourceError(f"{file.path} has no digests to verify: only save writes them")
    damaged = []
    try:
        listed = json.loads(text)
        for name in (name for name, (stored,) in reader.pieces.items() if stored.file is file):
            dtype, shape = reader.form(name)
            pieces = [(Region(tuple(start), tuple(size)), digest) for start, size, digest in listed[name]]
            if sum(prod(region.size) for region, _ in pieces) != prod(shape) or any(
                common(region, whole(shape)) != region or _digest(reader, name, region, dtype.itemsize) != digest
                for region, digest in pieces
            ):
                damaged.append(name)
    except SourceError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise SourceError(f"{file.path}: its digests are malformed ({error!r})") from None
    return damaged


def _digests(file: OpenFile) -> str | None:
    return read_index(file).metadata.get(f"{KEY}.digests")


def _digest(reader: Reader, name: str, region: Region, itemsize: int) -> str:
    state = xxhash.xxh3_64()
    for block in blocks(region, itemsize):
        state.update(as_bytes(reader.read(name, block)).numpy().data)
    return state.hexdigest()


def _of_delta(path: Path, saved: Saved, verify: bool) -> dict[str, Any]:
    with ExitStack() as until:
        files, forms = open_delta(path, saved, until)
        damaged = []
        for file in files if verify else ():
            for parcel, offset in file.parcels():
                try:
                    file.read(parcel, offset)
                except VerificationError:
                    damaged += [file.names[block.tensor] for block in parcel.blocks]
        return {
            "version": saved.version,
            "base": saved.base,
            "file_bytes": sum(file.file.nbytes for file in files),
            "tensors": {name: _row(dtypes.CODE_BY_NAME[dtype], shape) for name, (dtype, shape) in forms.items()},
            "values": list(read_outline(path, saved)),
            "damaged": list(dict.fromkeys(damaged)) if verify else None,
        }


def _text(found: dict[str, Any]) -> str:
    tensors = found["tensors"]
    lines = table([(name, row["dtype"], str(row["shape"]), f"{row['bytes']:,}") for name, row in tensors.items()])
    counts = ", ".join(f"{n:,} {dtype}" for dtype, n in Counter(row["dtype"] for row in tensors.values()).most_common())
    lines.append(f"tensors: {counts or 0}; {found['total_bytes']:,} bytes, in files of {found['file_bytes']:,}")
    if found["values"]:
        lines.append(f"nested state and values: {', '.join(found['values'])}")
    lines.append(f"version: {found['version'] or 'none'}")
    if found["base"]:
        lines.append(f"a delta from version: {found['base']}")
    if found["damaged"] is not None:
        lines += [f"DAMAGED: {name}" for name in found["damaged"]] or ["all digests match"]
    return "\n".join(lines)


def table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
