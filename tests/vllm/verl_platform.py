"""The CPU as a hardware platform in verl's registry. Its accelerators are only Ray's numbers."""

import os
import sys
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

sys.modules["trl"] = None  # If verl finds TRL, it imports a class that the tests' release no longer has.
_init_utils._check_module_states_for_sync_module_states = lambda states: None  # FSDP1 wants a GPU, but gloo needs none.


def _nothing(*arguments):
    return 0


_DEVICE = SimpleNamespace(
    **dict.fromkeys(["is_available", "empty_cache", "synchronize", "set_device", "manual_seed"], _nothing),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], _nothing),
    mem_get_info=lambda: (0, 0),
    get_device_name=lambda: "CPU",
)


class _DeviceId(str):
    """verl uses a device's id both as a device and after the colon in a device's name."""

    def __format__(self, spec):
        return "0"


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def current_device(self):
        return _DeviceId("cpu")

    def ray_resource_name(self):
        return "NPU"

    def ray_resource_options(self, num_gpus):
        return {"resources": {"NPU": num_gpus}}

    def communication_backend_name(self):
        """verl asks for this just before it makes a default group for "cpu:gloo,cpu:gloo", which torch rejects."""
        if "RANK" in os.environ and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return "gloo"
