"""The receiver in a vLLM worker. vLLM is imported only when it runs."""

import logging
import traceback
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.api import Handles, redact
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery.worker.receiver import Loader, receive
from checkpoint_engine.delivery.worker.views import Weights
from checkpoint_engine.devices.cuda import gpu_id
from checkpoint_engine.engines.vllm.client import BACKEND
from checkpoint_engine.engines.vllm.reload import Reload
from checkpoint_engine.errors import UsageError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Want

logger = logging.getLogger(__name__)

DRAFT = "draft."
"""Tensors whose names start with this are the draft model's."""


class VllmColocateWorkerExtension:
    """For vLLM's `--worker-extension-cls`, which makes it a base of the worker's class."""

    def update_weights_from_ipc(self: Any, zmq_handles: Handles) -> dict[str, str]:
        """Take one update. Returns `{"version": ...}`, or `{"error": ...}`: raising could kill the engine."""
        try:
            runner = self.model_runner
            model, draft = runner.get_model(), _draft_model(runner)
            version = take_update(zmq_handles, self.vllm_config, self.rank, self.device, model, draft)
            for reset in ("reset_lora_state", "reset_encoder_cache"):
                getattr(runner, reset, lambda: None)()
        except Exception as error:
            return {"error": log_failure(error)}
        return {"version": version}

    def checkpoint_engine_device_id(self: Any) -> str | None:
        """None on the CPU, where workers pair by position."""
        return _device_id(self.device)


def register_backend() -> None:
    """The `vllm.general_plugins` entry point, which runs in every process of vLLM."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:
        return  # This release has no weight-transfer backends.
    WeightTransferEngineFactory.register_engine(BACKEND, "checkpoint_engine.engines.vllm.backend", "Backend")


def take_update(
    handles: Handles,
    config: Any,
    rank: int,
    device: torch.device,
    model: Module,
    draft: Module | None,
    draft_only: bool = False,
) -> str:
    """Load `model`, `draft` or both from this worker's rank. Returns the version."""
    from vllm.config import set_current_vllm_config

    address = _choose(dict(handles), config.parallel_config, rank, device)  # type: ignore[arg-type]
    models = _Models(config, device, model, draft, draft_only)
    with set_current_vllm_config(config), torch.no_grad():
        try:
            loader = Loader(models.choose, models.load, models.finish, models.holds_layers, models.refuses)
            return receive(None, address, device.index, loader)
        finally:
            models.abandon()
            if device.type == "cuda":
                torch.cuda.empty_cache()  # A trainer may share this GPU.


def log_failure(error: Exception) -> str:
    text = redact("".join(traceback.format_exception(error)))
    logger.error("the weight update failed:\n%s", text)
    return text


class _Models:
    """Deals a checkpoint's tensors to the model and its draft model."""

    def __init__(
        self, config: Any, device: torch.device, model: Module, draft: Module | None, draft_only: bool
    ) -> None:
        self._target = None if draft_only else Reload(model, config.model_config, device)
        self._draft = None
        self._draft_takes_all = self._subset = False
        if draft is not None:
            draft_config = config.speculative_config.draft_model_config
            self._draft = Reload(draft, draft_config, device, owner=model)
            self._draft_takes_all = draft_config.model == config.model_config.model  # Multi-token prediction.
        self._reloads = [reload for reload in (self._target, self._draft) if reload]
        self.holds_layers = any(reload.holds_layers for reload in self._reloads)

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Want | None:
        self._subset = selected is not None
        names = catalogue.names if selected is None else [catalogue.names[number] for number in selected.tolist()]
        own = [name for name in names if name.startswith(DRAFT)]
        self._draft_takes_all &= not own
        if self._target or self._draft_takes_all:
            return None
        return Want.of(catalogue, dict.fromkeys(own))

    def load(self, weights: Weights) -> None:
        if self._target:
            self._target.load([(name, tensor) for name, tensor in weights if not name.startswith(DRAFT)])
        if self._draft:
            own = [(name.removeprefix(DRAFT), tensor) for name, tensor in weights if name.startswith(DRAFT)]
            self._draft.load(weights if self._draft_takes_all else own)

    def refuses(self, name: str) -> bool:
        """The target loads each bucket first, so what it refuses never reaches the draft."""
        first = self._draft if name.startswith(DRAFT) else self._target or self._draft
        return first is None or first.refuses(name.removeprefix(DRAFT))

    def finish(self) -> None:
        for reload in self._reloads:
            reload.finish(self._subset)

    def abandon(self) -> None:
        for reload in self._reloads:
            reload.abandon()


def _draft_model(runner: Any) -> Module | None:
    if hasattr(runner, "get_draft_model"):
        draft = runner.get_draft_model()
    else:
        draft = getattr(getattr(runner, "drafter", None), "model", None)
    return draft if isinstance(draft, Module) else None


def _device_id(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return gpu_id(torch.cuda.current_device() if device.index is None else device.index)


def _choose(handles: dict[str, str], parallel: Any, rank: int, device: torch.device) -> str:
    if device_id := _device_id(device):
        if device_id not in handles:
            raise UsageError(f"this worker is on {device_id}, but the addresses are for {name_some(list(handles))}")
        return handles[device_id]
    if not handles or len(handles) % parallel.world_size:
        raise UsageError(f"each replica has {parallel.world_size} workers, but there are {len(handles)} addresses")
    replica: int = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    # Behind an external load balancer, a server has only some of the replicas, and is given only their addresses.
    addresses: list[str] = list(handles.values())
    position: int = replica * parallel.world_size + rank
    return addresses[position % len(addresses)]
