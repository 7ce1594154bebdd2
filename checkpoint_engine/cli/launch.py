"""The processes that a command starts for itself. None outlives it."""

import argparse
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from checkpoint_engine.base.sockets import free_port
from checkpoint_engine.cli import positive, seconds, show_log
from checkpoint_engine.errors import CheckpointEngineError, PeerDiedError, RemoteError

T = TypeVar("T")

_EXIT_S = 5.0
_context = multiprocessing.get_context("forkserver")


class Child:
    """An object in a process of its own. The pipe to it is private, so it may carry pickles."""

    def __init__(self, make: Callable[..., object], *args: object, env: Mapping[str, str] | None = None) -> None:
        _context.set_forkserver_preload(["checkpoint_engine.ps", "checkpoint_engine.worker"])
        self.pipe, other_end = _context.Pipe()
        self._process = _context.Process(target=_host, args=(other_end, {**os.environ, **(env or {})}, make, args))
        self._process.start()
        other_end.close()

    def start(self, method: str, *args: object) -> None:
        with suppress(ConnectionError):  # Then `result` tells why.
            self.pipe.send((method, args))

    def result(self) -> Any:
        try:
            value, error = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise PeerDiedError(f"process {self._process.pid} of this command exited") from None
        if error is not None:
            raise error
        return value

    def call(self, method: str, *args: object) -> Any:
        self.start(method, *args)
        return self.result()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.pipe.close()
        if error_type not in (None, KeyboardInterrupt):  # A terminal interrupts the child too.
            self._process.terminate()
        try:
            self._process.join(_EXIT_S)
        finally:
            self._process.kill()
            self._process.join()


def _host(pipe: Connection, env: Mapping[str, str], make: Callable[..., object], args: tuple[object, ...]) -> None:
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGTERM, _leave)
    show_log()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        try:
            hosted = make(*args)
            while True:
                method, args = pipe.recv()
                pipe.send((getattr(hosted, method)(*args), None))
        except CheckpointEngineError as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, RemoteError(traceback.format_exc())))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_ranks(count: int, function: Callable[..., T], *args: object) -> list[T]:
    """Call a function in `count` processes, with the variables that torchrun would set. Raises the first error."""
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Child(_Rank, env={**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}))
            for rank in range(count)
        ]
        for rank in ranks:
            rank.start("run", function, args)
        results: dict[int, T] = {}
        while waiting := {rank.pipe: number for number, rank in enumerate(ranks) if number not in results}:
            ready = wait(list(waiting))
            results.update({number: ranks[number].result() for pipe, number in waiting.items() if pipe in ready})
    return [results[number] for number in range(count)]


def add_arguments(parser: argparse.ArgumentParser, default_ranks: str = "one for each GPU, or 1") -> None:
    """The flags of every command that `run_as_job` runs."""
    parser.add_argument(
        "--ranks", type=positive, help=f"how many to start, unless under torchrun (default: {default_ranks})"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: the GPUs, if there are any)")
    parser.add_argument(
        "--timeout", type=seconds, help="seconds that any wait may last without progress (default: 600)"
    )


def run_as_job(function: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Run `function` as one rank of a launcher's job, such as torchrun's, or else in ranks that this starts."""
    ranks = args.ranks or (args.device != "cpu" and torch.cuda.device_count()) or 1
    before = signal.signal(signal.SIGTERM, _leave)
    try:
        if "RANK" in os.environ or ranks == 1:
            _run_rank(function, args)
        else:
            run_ranks(ranks, _run_rank, function, args)
    finally:
        signal.signal(signal.SIGTERM, before)


def _run_rank(function: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    show_log("checkpoint_engine")
    function(args)


def _leave(number: int, frame: object) -> None:
    """Turn a signal into `SystemExit`, so that all clean-up code runs."""
    sys.exit(128 + number)


class _Rank:
    def run(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        return function(*args)
