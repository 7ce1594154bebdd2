"""What differs between the CPU and CUDA, behind one interface."""

import os

import torch

from checkpoint_engine.devices import cpu, cuda
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import UsageError


def for_rank(device: str | torch.device | None, rank: int, gpu_count: int | None) -> Device:
    """`device` if given; else the GPU of `LOCAL_RANK`, else of `rank % gpu_count`; the CPU if there is none."""
    try:
        chosen = torch.device(default_type() if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r}: {error}") from None
    if chosen.type == "cpu":
        return cpu.CpuDevice()
    if chosen.type != "cuda":
        raise UsageError(f"device={device!r}: only 'cpu' and 'cuda' are supported")
    if chosen.index is not None:
        return cuda.CudaDevice(chosen.index)
    if local_rank := os.environ.get("LOCAL_RANK"):
        return cuda.CudaDevice(int(local_rank))
    return cuda.CudaDevice(rank % max(1, gpu_count or torch.cuda.device_count()))


def for_worker(rank_device_id: str, index: int | None) -> Device:
    """The worker's side of the device that its rank uses."""
    if rank_device_id.startswith("CPU-"):
        return cpu.CpuDevice()
    return cuda.CudaDevice(cuda.find_gpu(rank_device_id, index))


def for_remote_worker(index: int | None) -> Device:
    """The GPU of this index, or else the one that the worker has been using, or else the CPU."""
    if not torch.cuda.is_available() or (index is None and not torch.cuda.is_initialized()):
        return cpu.CpuDevice()
    return cuda.CudaDevice(torch.cuda.current_device() if index is None else index)


def default_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
