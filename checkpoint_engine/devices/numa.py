"""Placing host memory near a PCI device, on machines with several NUMA nodes."""

import ctypes
import logging
import os
import platform
from pathlib import Path

logger = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")
_MBIND = {"x86_64": 237, "aarch64": 235}  # The C library has no wrapper for this system call.
_MPOL_PREFERRED = 1
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)


def node_of_pci_device(bus_id: str) -> int | None:
    """`bus_id` is like "0000:3B:00.0"."""
    try:
        node = int((PCI_DEVICES / bus_id.lower() / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def prefer(node: int, address: int, nbytes: int) -> None:
    """Have the range's future pages come from a node while it has any. Containers may forbid it, which is no error."""
    if (number := _MBIND.get(platform.machine())) is None:
        return
    mask = (ctypes.c_ulong * (node // _WORD_BITS + 1))()
    mask[-1] = 1 << node % _WORD_BITS
    arguments = (number, address, nbytes, _MPOL_PREFERRED, ctypes.addressof(mask), len(mask) * _WORD_BITS + 1, 0)
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_ulong, arguments)):
        logger.debug("cannot place host memory on NUMA node %d: %s", node, os.strerror(ctypes.get_errno()))
