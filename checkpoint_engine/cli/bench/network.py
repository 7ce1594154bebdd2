"""A network namespace of the benchmark's own, whose loopback is as slow as a link between sites."""

import ctypes
import shutil
import subprocess
from pathlib import Path

LINK_BITS_PER_S = 1e9
_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_WAIT_S = 60


def shape_own() -> bool | None:
    """Move to a network of this process's own, with a slow loopback. None if it stayed; False if that is fast."""
    if not all(map(shutil.which, ("ip", "tc"))) or ctypes.CDLL(None).unshare(_NEW_NETWORK):
        return None
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=_WAIT_S)
    command = f"tc qdisc add dev lo root tbf rate {LINK_BITS_PER_S:.0f}bit burst 256k latency 50ms"
    return not subprocess.run(command.split(), capture_output=True, timeout=_WAIT_S).returncode


def enter(pid: int) -> None:
    """Move to the network of this process."""
    with open(f"/proc/{pid}/ns/net") as network:
        if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "setns")


def loopback_bytes() -> int:
    """All that has crossed this process's loopback, with the packets' headers."""
    lines = (line.replace(":", " ").split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(fields[1]) for fields in lines if fields[0] == "lo")
