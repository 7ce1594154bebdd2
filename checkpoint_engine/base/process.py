"""Who a process is, and whether it still lives.

A closed socket is not proof enough of death: a forked child can keep it open.
"""

import os
from functools import cache
from pathlib import Path

from checkpoint_engine.base.wire import Message, digest


@cache
def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest(boot, os.readlink("/proc/self/ns/pid"), os.uname().nodename, str(os.getuid()))[:16]


def _started(pid: int) -> str | None:
    """The start time, which tells a process from a later one with its pid. None once it has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()


class Process(Message):
    pid_space: str
    pid: int
    started: str | None

    @staticmethod
    def current() -> "Process":
        return _identify(os.getpid())

    @property
    def visible(self) -> bool:
        return self.pid_space == _pid_space()

    @property
    def dead(self) -> bool:
        """Whether the process is known to have exited. False for one on another host or in another PID namespace."""
        return self.visible and _started(self.pid) != self.started


@cache
def _identify(pid: int) -> Process:
    return Process(pid_space=_pid_space(), pid=pid, started=_started(pid))


def host_id() -> str:
    """An id that is equal for processes that share a loopback interface."""
    return digest(Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net"))[:16]
