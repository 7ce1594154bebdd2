"""The receiver in a vLLM worker. vLLM is imported only when it runs."""

import logging
import traceback
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.api import Handles, redact
from checkpoint_engine.base import wire
from checkpoint_engine.devices.cuda import gpu_id
from checkpoint_engine.engines.vllm.adapters import Adapters
from checkpoint_engine.engines.vllm.models import Models
from checkpoint_engine.engines.vllm.releases import lifecycle
from checkpoint_engine.errors import UsageError, name_some
from checkpoint_engine.fleet.engine import INITIAL, REMOTE
from checkpoint_engine.receiving import receive
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.update.worker.receiver import Loader

logger = logging.getLogger(__name__)


class Description(wire.Message):
    """What a worker tells a client that has no HTTP routes to ask."""

    release: str
    device_id: str | None
    version: str
    asleep: bool
    quantised: bool
    multimodal: bool
    steps_on_demand: bool  # Its scheduler runs in its client's process, and only within the client's calls.


class VllmColocateWorkerExtension:
    """For vLLM's `--worker-extension-cls`, which makes it a base of the worker's class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """The one hook that an extension has before the worker's first sleep."""
        worker = super().__new__(cls)
        lifecycle.Sleep.of(worker)
        return worker

    def update_weights_from_ipc(self: Any, zmq_handles: Handles) -> dict[str, str]:
        """Take one update. Returns `{"version": ...}`, or `{"error": ...}`: raising could kill the engine."""
        try:
            from vllm.config import set_current_vllm_config

            draft, was_discarded = lifecycle.draft_model(self.model_runner), lifecycle.Sleep.of(self).discarded
            with lifecycle.heads_shared(draft):
                version = take_update(self, zmq_handles, draft, make_room=True)
            if version:  # A dry run has none.
                with set_current_vllm_config(self.vllm_config):
                    lifecycle.refresh(self.model_runner, was_discarded)
        except Exception as error:
            return {"error": log_failure(error)}
        return {"version": version}

    def checkpoint_engine_device_id(self: Any) -> str | None:
        """None on the CPU, where workers pair by position."""
        return _device_id(lifecycle.device_of(self))

    def checkpoint_engine_describe(self: Any) -> dict[str, Any]:
        """The fields of a `Description`."""
        import vllm

        model = self.vllm_config.model_config
        return Description(
            release=vllm.__version__,
            device_id=_device_id(lifecycle.device_of(self)),
            version=VllmColocateWorkerExtension.checkpoint_engine_version(self),
            asleep=lifecycle.Sleep.of(self).asleep,
            quantised=bool(model.quantization),
            multimodal=model.is_multimodal_model,
            steps_on_demand=not vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING,
        ).model_dump()

    def checkpoint_engine_undo_adapter(self: Any) -> None:
        """Go back to the adapter that the last update replaced."""
        Adapters.of(self).undo()

    def checkpoint_engine_version(self: Any, new: str | None = None) -> str:
        """Get or set the weight version, for releases that keep none."""
        self._checkpoint_engine_version = new or vars(self).get("_checkpoint_engine_version", INITIAL)
        return str(self._checkpoint_engine_version)


def take_update(
    worker: Any, handles: Handles, draft: Module | None, draft_only: bool = False, make_room: bool = False
) -> str:
    """Load the worker's model, `draft` or both from the address meant for it. Returns the version."""
    from vllm.config import set_current_vllm_config

    config, device = worker.vllm_config, lifecycle.device_of(worker)
    address = _choose(dict(handles), config.parallel_config, worker.rank, device)  # type: ignore[arg-type]
    models = Models(worker, draft, draft_only)
    with set_current_vllm_config(config), torch.no_grad(), ExitStack() as loan:
        # Not before the first bucket: by then the ring has its size, and cannot take the memory that is lent.
        borrow = cache(lambda: make_room and loan.enter_context(lifecycle.kv_cache_lent(worker)))

        def load(bucket: Bucket) -> None:
            borrow()
            models.load(bucket)

        try:
            return receive(None, address, device.index, Loader(models.choose, load, models.finish, models.survey))
        finally:
            models.abandon()
            if device.type == "cuda":
                torch.cuda.empty_cache()  # A trainer may share this GPU.


def log_failure(error: Exception) -> str:
    text = redact("".join(traceback.format_exception(error)))
    logger.error("the weight update failed:\n%s", text)
    return text


def _device_id(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return gpu_id(torch.cuda.current_device() if device.index is None else device.index)


def _choose(handles: dict[str, str], parallel: Any, rank: int, device: torch.device) -> str:
    if device_id := _device_id(device):
        if device_id not in handles and f"{REMOTE}0" in handles:
            return handles[f"{REMOTE}0"]
        if device_id not in handles:
            raise UsageError(f"this worker is on {device_id}, but the addresses are for {name_some(list(handles))}")
        return handles[device_id]
    if len(handles) == 1 and parallel.distributed_executor_backend == "external_launcher":
        return next(iter(handles.values()))  # Each of its workers has an `LLM` to itself.
    if not handles or len(handles) % parallel.world_size:
        raise UsageError(f"each replica has {parallel.world_size} workers, but there are {len(handles)} addresses")
    replica: int = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    # Behind an external load balancer, a server has only some of the replicas, and is given only their addresses.
    addresses: list[str] = list(handles.values())
    position: int = replica * parallel.world_size + rank
    return addresses[position % len(addresses)]
