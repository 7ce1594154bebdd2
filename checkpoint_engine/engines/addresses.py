"""How a worker finds its own among the addresses that its engine was sent."""

from collections.abc import Mapping

import torch

from checkpoint_engine.devices.cuda import gpu_id
from checkpoint_engine.engines.contract import REMOTE
from checkpoint_engine.errors import UsageError, name_some


def device_id_of(device: torch.device) -> str | None:
    """None on the CPU, where workers pair with ranks by position."""
    if device.type != "cuda":
        return None
    return gpu_id(torch.cuda.current_device() if device.index is None else device.index)


def choose_address(handles: Mapping[str, str], device: torch.device, position: int, replica_size: int) -> str:
    """A worker on a GPU chooses by its device's id, and one on the CPU by its position among all replicas' workers."""
    if device_id := device_id_of(device):
        if address := handles.get(device_id) or handles.get(f"{REMOTE}0"):
            return address
        raise UsageError(f"this worker is on {device_id}, but the addresses are for {name_some(list(handles))}")
    if not handles or len(handles) % replica_size:
        raise UsageError(f"each replica has {replica_size} workers, but there are {len(handles)} addresses")
    # Behind an external load balancer, a server has only some of the replicas, and is given only their addresses.
    return list(handles.values())[position % len(handles)]
