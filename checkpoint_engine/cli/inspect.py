"""Show what a checkpoint on disk holds, and check its digests."""

import argparse
import json
from collections import Counter
from contextlib import closing
from math import prod
from pathlib import Path
from typing import Any

import xxhash

from checkpoint_engine.errors import SourceError, VerificationError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.sources.files.deltas import Delta
from checkpoint_engine.sources.files.folder import find_saved, read_outline
from checkpoint_engine.sources.files.reader import Reader
from checkpoint_engine.sources.files.reading import read_all
from checkpoint_engine.sources.files.stored import Read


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
    found = _of_delta(Delta(path, saved), args.verify) if saved and saved.base else _of_whole(path, args.verify)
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
            "damaged": _damaged(reader) if verify else None,
        }


def _damaged(reader: Reader) -> list[str]:
    if plain := [stored.file.path for stored in reader.index.tensors if stored.digests is None]:
        raise SourceError(f"{plain[0]} has no digests to verify: only save writes them")
    damaged = []
    for stored in reader.index.tensors:
        try:
            read_all([Read(stored, stored.region, None)])
        except VerificationError:
            damaged.append(stored.name)
    return damaged


def _of_delta(delta: Delta, verify: bool) -> dict[str, Any]:
    with delta.open() as (files, specs):
        damaged = []
        for file in files if verify else ():
            for group, offset in file.groups():
                try:
                    file.read(group, offset)
                except VerificationError:
                    damaged += file.tensors_in(group)
        return {
            "version": delta.saved.version,
            "base": delta.saved.base,
            "file_bytes": sum(file.file.nbytes for file in files),
            "tensors": {name: _row(dtypes.CODE_BY_NAME[dtype], shape) for name, (dtype, shape) in specs.items()},
            "values": list(read_outline(*delta)),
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
