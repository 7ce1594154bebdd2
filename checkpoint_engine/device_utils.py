"""The kind of device that a server uses, for launch scripts."""

from types import ModuleType

import torch

from checkpoint_engine import devices
from checkpoint_engine.devices.cuda import gpu_id


class DeviceManager:
    def __init__(self, device_type: str | None = None) -> None:
        self.device_type = device_type or devices.default_type()
        self.device_module: ModuleType = torch.cuda if self.device_type == "cuda" else torch.cpu
        self.backend = "nccl" if self.device_type == "cuda" else "gloo"


def _get_physical_gpu_id(device_manager: DeviceManager, device_index: int | None = None) -> str:
    """The id by which a worker finds its address: `GPU-<uuid>` for a CUDA index, `CPU-<rank>` for a rank."""
    if device_manager.device_type != "cuda":
        return f"CPU-{device_index or 0}"
    return gpu_id(torch.cuda.current_device() if device_index is None else device_index)
