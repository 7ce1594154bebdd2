"""Check what users trip on, on this machine or in an engine, and say how to mend each."""

import argparse
import json

from checkpoint_engine.cli import engines, seconds
from checkpoint_engine.cli.doctor.engine import check_engine
from checkpoint_engine.cli.doctor.machine import check_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--endpoint", metavar="URL", help="check this vLLM or SGLang server instead, without changing or pausing it")
    engines.add_connection_arguments(parser, default_engine=None)
    add("--device", choices=["cpu", "cuda"], help="where the trainer runs (default: a GPU, if there is one)")
    add("--timeout", type=seconds, default=30, help="seconds that the engine has for each answer (default: 30)")
    add("--wait", action="store_true", help="wait up to --timeout for an engine that is still starting")


def run(args: argparse.Namespace) -> int:
    findings = check_machine() if args.endpoint is None else check_engine(args)
    if args.json:
        print(json.dumps({name: finding._asdict() for name, finding in findings.items()}, indent=1))
    for name, (status, detail, fix) in () if args.json else findings.items():
        print(f"{status:<8}{name:<15}{detail}" + (f"\n{'':<23}Fix: {fix}" if fix else ""))
    return int(any(finding.status == "failed" for finding in findings.values()))
