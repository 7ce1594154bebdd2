"""The default process group, for launch scripts that call `ParameterServer.init_process_group`."""

from torch.distributed import barrier, destroy_process_group, is_initialized

from checkpoint_engine.errors import UsageError

__all__ = ["barrier", "destroy_process_group", "is_initialized", "use_backend"]


def use_backend(backend: str | None) -> None:
    """Accepts "vllm_nccl" and changes nothing: a server's groups never disturb those of its process."""
    if backend and backend != "vllm_nccl":
        raise UsageError(f"unknown backend {backend!r}: only 'vllm_nccl' is accepted")
