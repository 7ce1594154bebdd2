"""Check this machine: torch, CUDA, its limits, and a real update between two processes."""

import resource
import shutil
from collections.abc import Callable
from importlib.metadata import distributions

import torch
import torch.distributed as dist

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.cli.bench.workloads import Shapes, Worker, asking, filled
from checkpoint_engine.cli.doctor.finding import Finding
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.devices.cuda import cupy_package
from checkpoint_engine.ps import ParameterServer


def check_machine() -> dict[str, Finding]:
    return {name: _examine(check, fix) for name, check, fix in _CHECKS}


def _examine(check: Callable[[], Finding], fix: str) -> Finding:
    try:
        return check()
    except Exception as error:
        return Finding("failed", str(error).partition("\n")[0], fix)


def _settings() -> Finding:
    return Finding("ok", ", ".join(f"PS_{name.upper()}" for name in Settings.read().model_fields_set) or "none is set")


def _torch() -> Finding:
    if torch.__version__ < "2.6" or not dist.is_available() or not dist.is_gloo_available():
        return Finding("failed", f"{torch.__version__} is too old, or lacks gloo", "pip install 'torch>=2.6'")
    return Finding("ok", torch.__version__)


def _cuda() -> Finding:
    if torch.version.hip:
        return Finding(
            "failed", f"torch is built for ROCm {torch.version.hip}, which is not supported", "use a CUDA build"
        )
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi") is None:
            return Finding("ok", "no GPU, so the CPU is used")
        if torch.version.cuda is None:
            return Finding(
                "warning", "there is an NVIDIA driver, but torch has no CUDA", "install a CUDA build of torch"
            )
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; the driver must be at least as new as torch's CUDA"
        return Finding("warning", f"torch has CUDA {torch.version.cuda}, but sees no GPU", fix)
    if not dist.is_nccl_available():
        return Finding("failed", "torch has no NCCL", "install an official CUDA build of torch")
    return Finding("ok", f"{torch.version.cuda}, {torch.cuda.device_count()} × {torch.cuda.get_device_name()}")


def _cupy() -> Finding:
    found = {package.name.lower(): package.version for package in distributions()}
    found = {name: version for name, version in found.items() if name == "cupy" or name.startswith("cupy-")}
    listed, wanted = ", ".join(f"{name} {version}" for name, version in found.items()), cupy_package()
    if not torch.cuda.is_available() or torch.version.hip:
        return Finding("ok", listed or "not needed without an NVIDIA GPU")
    if not found:
        return Finding("failed", "not installed", f"pip install {wanted}")
    if set(found) in ({wanted}, {"cupy"}):
        return Finding("ok", listed)
    fix = f"pip uninstall {' '.join(found)} && pip install {wanted}"
    return Finding("failed" if len(found) > 1 else "warning", f"{listed}, but torch calls for {wanted} alone", fix)


def _round_trip() -> Finding:
    shapes: Shapes = {"weight": (1024, 1024)}
    with ParameterServer(world_size=1) as ps, Child(Worker, shapes, device := ps.device_manager.device_type) as worker:
        report = ps.publish("doctor", filled(shapes, 1), asking(worker, 0), timeout=60, verify=True)
        worker.call("check", 1)
    return Finding("ok", f"another process took an update on the {device} device, by the {report.route} route")


def _shm() -> Finding:
    total, _, free = shutil.disk_usage("/dev/shm")
    detail = f"{free / 2**30:.2f} GiB free of {total / 2**30:.2f}"
    if free < 1 << 30:
        fix = "NCCL needs some: docker run --ipc=host or --shm-size=16g; in Kubernetes, an emptyDir of medium Memory"
        return Finding("warning", detail, fix)
    return Finding("ok", detail)


def _locked_memory() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "unlimited")
    if not torch.cuda.is_available():
        return Finding("ok", f"{limit >> 20} MiB, and the CPU route locks none")
    fix = "ulimit -l unlimited, or docker run --ulimit memlock=-1"
    return Finding("warning", f"{limit >> 20} MiB, which is too little for RDMA", fix)


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < 4096:
        return Finding("warning", f"{limit}; each rank and each mapped file takes a few", "ulimit -n 65536")
    return Finding("ok", str(limit))


_CHECKS: list[tuple[str, Callable[[], Finding], str]] = [
    ("settings", _settings, "correct or unset that variable"),
    ("torch", _torch, "reinstall torch"),
    ("CUDA", _cuda, "check nvidia-smi"),
    ("CuPy", _cupy, "reinstall CuPy"),
    ("IPC", _round_trip, "mend what failed above. In a container, use --ipc=host and --pid=host. WSL2 has no CUDA IPC"),
    ("/dev/shm", _shm, "mount a tmpfs at /dev/shm"),
    ("locked memory", _locked_memory, ""),
    ("open files", _open_files, ""),
]
