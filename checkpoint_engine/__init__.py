"""Put a trainer's new weights into running inference workers."""

from importlib import import_module
from typing import Any

__version__ = "1.0.0"

# Names load on first use, so that a worker imports none of the server's machinery.
_HOMES = {
    "ParameterServer": "ps",
    "VllmEngine": "fleet.vllm.engine",
    "SglangEngine": "fleet.sglang.engine",
    "Piece": "sources.shards",
    "model_tensors": "models.tensors",
    "read_checkpoint": "sources.files.read_checkpoint",
    "receive_into": "worker",
    "update_weights_from_ipc": "worker",
    "request_inference_to_update": "api",
    "VllmColocateWorkerExtension": "worker",
    "HoldUntilUpdated": "engines.vllm.holding",
    "DeviceManager": "device_utils",
    "CheckpointEngineError": "errors",
}
__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
