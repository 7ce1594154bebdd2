"""Run each rank's server behind HTTP."""

import argparse
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.sockets import is_loopback, parse_host
from checkpoint_engine.cli import launch
from checkpoint_engine.errors import ResourceError, UsageError
from checkpoint_engine.ps import ParameterServer

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--uds", metavar="PATH", help="listen at this Unix socket instead of TCP; {rank} in it stands for the rank")
    add("--host", default="127.0.0.1", help="any but loopback needs PS_SERVICE_TOKEN (default: %(default)s)")
    add("--port", type=int, default=19750, help="of a host's first rank; the rest follow (default: %(default)s)")
    add("--allow-dir", action="append", default=[], metavar="DIR", help="register only files in here; may be repeated")
    launch.add_arguments(parser, default_ranks="1")


def run(args: argparse.Namespace) -> int:
    if absent := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise ResourceError(f"the service needs the 'service' extra. Run: pip install {' '.join(absent)}")
    args.host = args.host and parse_host(args.host, "--host")
    if not args.uds and not is_loopback(args.host) and not Settings.read().service_token:
        raise UsageError(f"other hosts can reach {args.host}, so set PS_SERVICE_TOKEN: callers must then present it")
    args.allow_dir = [Path(os.path.expanduser(folder)).resolve() for folder in args.allow_dir]
    if absent := [str(folder) for folder in args.allow_dir if not folder.is_dir()]:
        raise UsageError(f"--allow-dir {absent[0]}: no such folder")
    args.ranks = args.ranks or 1
    launch.run_as_job(_serve, args)
    return 0


def _serve(args: argparse.Namespace) -> None:
    import uvicorn

    from checkpoint_engine.service.access import Access
    from checkpoint_engine.service.app import create_app

    for handler in (*logging.getLogger().handlers, *logging.getLogger("checkpoint_engine").handlers):
        handler.addFilter(_on_one_line)
    access = Access(Settings.read().service_token, args.allow_dir, on_tcp=not args.uds)
    with ParameterServer(device=args.device, timeout=args.timeout) as ps, _listen(args, ps.rank) as listener:
        logger.info("rank %d listens at %s", ps.rank, listener.getsockname())
        uvicorn.Server(uvicorn.Config(create_app(ps, access, args.timeout), log_level="warning")).run([listener])


def _on_one_line(record: logging.LogRecord) -> bool:
    """Callers choose the names and paths that get logged, and must not be able to start a line of their own."""
    record.msg, record.args = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage()), None
    return True


@contextmanager
def _listen(args: argparse.Namespace, rank: int) -> Iterator[socket.socket]:
    """uvicorn would make a Unix socket writable by all users; this one follows the umask."""
    where: Any
    if args.uds:
        where, family = os.path.expanduser(args.uds.replace("{rank}", str(rank))), socket.AF_UNIX
        with socket.socket(family) as probe:
            if Path(where).is_socket() and probe.connect_ex(where):
                os.unlink(where)  # Left by a service that was killed.
    else:
        where = (args.host, args.port and args.port + int(os.environ.get("LOCAL_RANK", 0)))
        family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        listener = socket.create_server(where, family=family)
    except (OSError, OverflowError) as error:
        raise ResourceError(f"rank {rank} cannot listen at {where}: {error}. Each rank needs its own") from error
    try:
        with listener:
            yield listener
    finally:
        if isinstance(where, str):
            Path(where).unlink(missing_ok=True)
