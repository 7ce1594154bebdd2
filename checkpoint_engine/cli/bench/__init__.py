"""Each figure is a ratio to a baseline that is measured in the same run. A suite is a module with `rows(options)`."""

import argparse
import json
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec

import torch

from checkpoint_engine.cli import positive
from checkpoint_engine.cli.bench.measuring import Options, Row

_SUITES = (
    "core",
    "overhead",
    "alternatives",
    "sharded",
    "trainers",
    "experts",
    "fleet",
    "tcp",
    "nixl",
    "replication",
    "persistence",
    "growth",
    "planning",
    "order",
    "gpu",
)
_WIDTHS = (62, 10, 10, 40, 6, 6, 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suite", action="append", choices=[*_SUITES, "all"], help="may be repeated (default: core)")
    parser.add_argument("--scale", type=_scale, default=1.0, help="multiplies the size of every workload")
    parser.add_argument("--repeats", type=positive, default=4, help="timed runs of each figure; the best counts")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _scale(text: str) -> float:
    if not 0 < (scale := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("must be above 0 and below 1e6")
    return scale


def run(args: argparse.Namespace) -> int:
    suites = args.suite or ["core"]
    if "all" in suites:
        possible = {
            "gpu": torch.cuda.is_available(),
            "trainers": bool(find_spec("peft")),
            "nixl": bool(find_spec("nixl")),
        }
        suites = [suite for suite in _SUITES if possible.get(suite, True)]
    options = Options(args.scale, args.repeats)
    measured = (row for suite in suites for row in import_module(f"{__name__}.{suite}").rows(options))
    machine = {
        "cores": len(os.sched_getaffinity(0)),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    if args.json:
        described = [{**asdict(row), "ratio": row.ratio, "met": row.met} for row in measured]
        print(json.dumps({"machine": machine, **asdict(options), "rows": described}, indent=1))
    else:
        print(", ".join(f"{key}: {value}" for key, value in {**machine, **asdict(options)}.items() if value))
        print_rows(measured)
    return 0


def print_rows(rows: Iterable[Row]) -> None:
    """Each row is printed as it comes, so that an error or a timeout loses none of those before it."""

    def print_line(*cells: str) -> None:
        print("  ".join(map(str.ljust, cells, _WIDTHS)).rstrip(), flush=True)

    print_line("", "measured", "baseline", "", "ratio", "target", "")
    for row in rows:
        target = "" if row.target is None else f"{'≥' if row.higher_is_better else '≤'} {row.target:g}"
        verdict = {None: "", True: "met", False: "MISSED"}[row.met]
        value, baseline = (f"{amount:.4g} {row.unit}" for amount in (row.value, row.baseline_value))
        print_line(row.name, value, baseline, row.baseline, f"{row.ratio:.4g}", target, verdict)
