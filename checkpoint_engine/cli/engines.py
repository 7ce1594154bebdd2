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
    add = parser.add_argument
    add_connection_arguments(parser, default_engine="vllm")
    add("--wake", action="store_true", help="wake a sleeping engine: its weights before the update, and the rest after")
    add("--no-check-finite", dest="check_finite", action="store_false", help="let NaN and infinities through")


def add_connection_arguments(parser: argparse.ArgumentParser, default_engine: str | None) -> None:
    add, variables = parser.add_argument, " or ".join(_KEY_VARIABLES.values())
    add("--engine", choices=_KEY_VARIABLES, default=default_engine, help=f"its API key is taken from {variables}")
    add("--uds", help="a Unix socket through which to reach the engine")


def engine_at(url: str, args: argparse.Namespace) -> Engine:
    return engine_of_kind(args.engine, url, args.uds, args.wake)


def engine_of_kind(kind: str, url: str, uds: str | None, wake: bool) -> Engine:
    return (VllmEngine if kind == "vllm" else SglangEngine)(url, wake=wake, headers=headers_for(kind), uds=uds)


def headers_for(kind: str) -> dict[str, str]:
    variable = _KEY_VARIABLES[kind]
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds characters that an HTTP header cannot")
    return {"Authorization": f"Bearer {key}"} if key else {}
