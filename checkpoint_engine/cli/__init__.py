"""The `checkpoint-engine` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from checkpoint_engine import __version__
from checkpoint_engine.errors import CheckpointEngineError

COMMANDS = {
    "demo": "update live workers with a real model, and show that it worked",
    "update": "give a checkpoint to running vLLM or SGLang servers",
    "join": "give running servers another job's checkpoint, and with --follow each later one",
    "serve": "run a server behind HTTP",
    "inspect": "show what a checkpoint on disk holds, and verify it",
    "diff": "show what changed between two checkpoints on disk",
    "doctor": "check this machine's set-up, or with --endpoint a running engine",
    "bench": "measure this machine against the speed targets",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="checkpoint-engine", description="Put new weights into running workers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            if name in argv[:1]:  # Importing torch takes seconds, and --help needs none of it.
                module = import_module(f"{__name__}.{name}")
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(argv)
        show_log()
        return int(args.run(args))
    except CheckpointEngineError as error:
        print(f"checkpoint-engine: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("checkpoint-engine: interrupted", file=sys.stderr)
        return 130


def show_log(of: str = __name__) -> None:
    """Show the INFO lines of this package. By default they are only the commands' own, and not one for each update."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger(of).setLevel(logging.INFO)


def seconds(text: str) -> float:
    if not 0 < (number := float(text)) < 1e7:
        raise argparse.ArgumentTypeError("must be above 0 and below 1e7")
    return number


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number
