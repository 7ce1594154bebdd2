"""Network namespaces of the benchmark's own: one with a loopback as slow as a link between sites, or several hosts."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from checkpoint_engine.cli.launch import Child

LINK_BITS_PER_S = 1e9
OWN_ADDRESS = "10.77.0.1"  # Among `switched_hosts`.
_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_WAIT_S = 60


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True, timeout=_WAIT_S)


def _leave_network() -> bool:
    """Move to a network of this process's own, if it may."""
    if not shutil.which("ip") or ctypes.CDLL(None).unshare(_NEW_NETWORK):
        return False
    _ip("link set lo up")
    return True


def shape_own() -> bool | None:
    """Move to a new network namespace, and slow its loopback down.

    Returns None if the process could not move, and False if the loopback could not be slowed.
    """
    if not shutil.which("tc") or not _leave_network():
        return None
    command = f"tc qdisc add dev lo root tbf rate {LINK_BITS_PER_S:.0f}bit burst 256k latency 50ms"
    return not subprocess.run(command.split(), capture_output=True, timeout=_WAIT_S).returncode


def enter(pid: int) -> None:
    """Move to the network namespace of the process `pid`."""
    with open(f"/proc/{pid}/ns/net") as network:
        if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "setns")


class _Keeper:
    """A process that keeps a network namespace."""

    def start(self) -> int:
        if not _leave_network():
            raise OSError("cannot make a network namespace")
        return os.getpid()

    def ip(self, command: str) -> None:
        _ip(command)


def switched_hosts(count: int, stack: ExitStack) -> list[int] | None:
    """Move to a new network namespace, joined to `count` others by a switch. Returns None if that is not allowed.

    Returns a process in each of the others, which `stack` ends. Every host's interface is called "wire".
    """
    if not _leave_network():
        return None
    switch, *keepers = (stack.enter_context(Child(_Keeper)) for _ in range(count + 1))
    switch.call("start")
    switch.call("ip", "link add name switch up type bridge")
    hosts = [keeper.call("start") for keeper in keepers]
    for number, (pid, keeper) in enumerate(zip([os.getpid(), *hosts], [None, *keepers], strict=True), 1):
        switch.call("ip", f"link add name port{number} up master switch type veth peer name wire netns {pid}")
        for command in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up"):
            _ip(command) if keeper is None else keeper.call("ip", command)
    return hosts


class Traffic(NamedTuple):
    received: int
    sent: int


def traffic(interface: str, pid: int | str = "self") -> Traffic:
    """All bytes that have crossed an interface of a process's network, with the packets' headers."""
    lines = (line.replace(":", " ").split() for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines())
    return next(Traffic(int(fields[1]), int(fields[9])) for fields in lines if fields[0] == interface)


def loopback_bytes() -> int:
    return traffic("lo").received
