"""Start engines' servers by forking a process that has made their long imports once."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


class Launcher:
    """Runs `module`, which imports an engine and then calls `fork_servers`.

    This package's settings reach each server as they are at its own start, since a test may set one for a while.
    """

    def __init__(self, module, env):
        self._env = env
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", module],
            env={name: value for name, value in os.environ.items() if not name.startswith("PS_")} | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def start(self, log, arguments, env):
        """The server leads a process group, runs in its log's folder, and has the present environment with `env`."""
        env = {**os.environ, **self._env, **env}
        print(json.dumps({"log": str(log), "arguments": arguments, "env": env}), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("started "):
                return psutil.Process(int(line.split()[1]))
        self._log.seek(0)
        raise AssertionError(f"the engine cannot be imported:\n{self._log.read()[-12_000:]}")

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._log.close()


def has_ended(server):
    try:
        return server.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fork_servers(module):
    """Run `module` as a program for each line of standard input."""
    for line in sys.stdin:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(module,), kwargs=json.loads(line))
        server.start()
        print("started", server.pid, flush=True)
    os._exit(0)  # A normal exit would wait for the servers.


def _serve(module, log, arguments, env):
    os.setsid()
    sys.stdin = None  # uvicorn would pass the number of this descriptor to the workers that it spawns.
    os.chdir(Path(log).parent)
    os.environ.update(env)
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
