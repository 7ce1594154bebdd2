"""Real processes that run the functions they are sent. They fork from a server that has imported torch."""

import gc
import multiprocessing
import os
import tempfile
import threading
import time
import traceback
from itertools import pairwise
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

import cloudpickle

WAIT_S = 120

_children_lock = threading.Lock()  # Starting a process polls all the others.
_context = multiprocessing.get_context("forkserver")
# CuPy is left out where it is not installed. Importing it starts no CUDA context, so the server can still fork.
# Larger packages, such as transformers, would cost every fork more time than they save the few that need them.
_context.set_forkserver_preload(
    ["checkpoint_engine.ps", "checkpoint_engine.worker", "cloudpickle", "cupy", "httpx", "hypothesis", "pytest"]
)


class ActorDied(Exception):
    pass


class Reply:
    def __init__(self, connection):
        self._connection = connection

    def outcome(self):
        """(value, None) or (None, error). `finished_at` is then the monotonic time at which the function ended."""
        with self._connection:
            assert self._connection.poll(WAIT_S), "the process hangs"
            try:
                value, errors, self.finished_at = cloudpickle.loads(self._connection.recv_bytes())
            except (EOFError, ConnectionError):
                return None, ActorDied()
        for error, cause in pairwise(errors):
            error.__cause__ = cause
        return value, errors[0] if errors else None

    def abandon(self):
        self._connection.close()

    def result(self):
        value, error = self.outcome()
        if error is not None:
            raise error
        return value


class Actor:
    """A handle to a process. It can be sent to other actors, which can then call this one."""

    def __init__(self, path, pid):
        self.path, self.pid = path, pid

    def submit(self, function, *args, **kwargs):
        """Start `function(state, ...)` on the process's main thread. `state` lasts from call to call."""
        connection = Client(self.path)
        connection.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        return Reply(connection)

    def run(self, function, *args, **kwargs):
        return self.submit(function, *args, **kwargs).result()


class Actors:
    """Starts actors, and kills those that it started."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="actors-")
        self._processes = []

    def start(self, env=None):
        path = f"{self._folder.name}/{len(self._processes)}"
        ready, announce = _context.Pipe(duplex=False)
        process = _context.Process(target=_serve, args=(path, {**os.environ, **(env or {})}, announce))
        with _children_lock:
            process.start()
        self._processes.append(process)
        announce.close()
        with ready:
            ready.recv()
        return Actor(path, process.pid)

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with _children_lock:
                process.join()
                process.close()
        self._folder.cleanup()


def _serve(path, env, announce):
    import torch

    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    gc.freeze()  # Or each collection would walk, and so copy, all that torch has imported.
    state = SimpleNamespace()
    with Listener(path, backlog=16) as listener:
        with announce:
            announce.send(None)
        while True:
            with listener.accept() as connection:
                _answer(connection, state)


def _answer(connection, state):
    value, errors = None, []
    try:
        function, args, kwargs = cloudpickle.loads(connection.recv_bytes())
        value = function(state, *args, **kwargs)
    except BaseException as error:
        if isinstance(error, AssertionError):
            error.args = (*error.args, traceback.format_exc())
        errors = causes(error)
    try:
        connection.send_bytes(cloudpickle.dumps((value, errors, time.monotonic())))
    except OSError:
        return  # The caller did not wait.


def causes(error):
    """An error and its chain of causes, which pickling would drop."""
    return [] if error is None else [error, *causes(error.__cause__)]


def wait_until(condition, what="the condition", seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.005)
    return value


def resources(state):
    """Counts of what a failure must not leave behind."""
    with open("/proc/self/maps") as maps:
        mappings = sum("memfd:checkpoint-engine" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings
