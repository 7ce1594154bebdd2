"""The flags and variables by which a command reaches its engines."""

import argparse
import os

from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.sglang import callers
from checkpoint_engine.fleet.sglang.engine import SglangEngine
from checkpoint_engine.fleet.vllm import server
from checkpoint_engine.fleet.vllm.engine import VllmEngine

ENDPOINT = "http://localhost:19730"

_KEY_VARIABLES = {"vllm": server.KEY_VARIABLE, "sglang": callers.KEY_VARIABLE}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, variables = parser.add_argument, " or ".join(_KEY_VARIABLES.values())
    add("--engine", choices=_KEY_VARIABLES, default="vllm", help=f"its API key is taken from {variables}")
    add("--uds", help="a Unix socket through which to reach the engine")
    add("--wake", action="store_true", help="wake a sleeping engine: its weights before the update, and the rest after")
    add("--no-check-finite", dest="check_finite", action="store_false", help="let NaN and infinities through")


def engine_at(url: str, args: argparse.Namespace) -> Engine:
    variable = _KEY_VARIABLES[args.engine]
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds characters that an HTTP header cannot")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return (VllmEngine if args.engine == "vllm" else SglangEngine)(url, wake=args.wake, headers=headers, uds=args.uds)
