"""The receiver in a vLLM worker. vLLM is imported only when it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine import devices
from checkpoint_engine.api import Handles, redact
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.addresses import choose_address, device_id_of
from checkpoint_engine.engines.contract import BUILD, state_of
from checkpoint_engine.engines.failures import log_failure
from checkpoint_engine.engines.starting.loading import start_worker
from checkpoint_engine.engines.vllm.adapters import Adapters
from checkpoint_engine.engines.vllm.connectors import connectors_of
from checkpoint_engine.engines.vllm.contract import BACKEND, Description, Lockstep, is_started_by_us
from checkpoint_engine.engines.vllm.models import Models
from checkpoint_engine.engines.vllm.releases import lifecycle
from checkpoint_engine.engines.vllm.releases.scheduling import Preemptions
from checkpoint_engine.engines.vllm.replicas import meeting_of
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.address import OPENING, Address
from checkpoint_engine.update.record import Content, State
from checkpoint_engine.update.worker.loader import NO_LOADER, Loader
from checkpoint_engine.update.worker.receiver import Receiver, receive


class VllmColocateWorkerExtension:
    """For vLLM's `--worker-extension-cls`, which makes it a base of the worker's class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Start watching the worker. This is the only hook that an extension has before the worker's first sleep."""
        worker = super().__new__(cls)
        watch(worker)
        return worker

    def update_weights_from_ipc(self: Any, zmq_handles: Handles) -> dict[str, str]:
        """Take one update, or one step of it. Returns `{"version": ...}` or `{"error": ...}`, since raising could kill
        the engine."""
        try:
            address = address_for(self, zmq_handles)
            if (operation := Address.parse(address).operation) == "open":
                Preemptions.of(self).forbidden = False
            if operation in OPENING:  # The engine is serving, so its models are left alone.
                return {"version": _receiver(self).receive(address, self.device.index, NO_LOADER)}
            draft, was_discarded = lifecycle.draft_model(self.model_runner), lifecycle.Sleep.of(self).discarded
            with lifecycle.heads_shared(draft):
                version = take_update(self, address, draft, make_room=True)
            if version:  # A call that only checked the checkpoint returns no version.
                _refresh(self, was_discarded)
        except Exception as error:
            return {"error": log_failure(error)}
        return {"version": version}

    def checkpoint_engine_start(self: Any, location: str, timeout_s: float) -> dict[str, str]:
        """Load the newest version that these metas name. Returns as an update does, or nothing if it stays empty."""
        try:
            meeting, draft = meeting_of(self.vllm_config, timeout_s), lifecycle.draft_model(self.model_runner)
            device = devices.for_remote_worker(self.device.index)
            loader_of = partial(_loader, self, draft, make_room=True)
            with lifecycle.heads_shared(draft):
                label = start_worker(location, meeting, device, loader_of, _receiver(self).record)
            if label is None:
                return {}
            _refresh(self, was_discarded=False)
        except Exception as error:
            log_failure(error)
            return {"error": redact(str(error))}
        return {"version": label}

    def checkpoint_engine_describe(self: Any) -> dict[str, Any]:
        """The fields of a `Description`."""
        import vllm

        model, connectors = self.vllm_config.model_config, connectors_of(self.vllm_config)
        return Description(
            release=vllm.__version__,
            build=BUILD,
            device_id=device_id_of(self.device),
            holding=_receiver(self).record.holding,
            is_torn=_receiver(self).record.state in (State.WRITING, State.TORN),
            is_empty=is_started_by_us(self.vllm_config) and _has_no_weights(self),
            asleep=lifecycle.Sleep.of(self).asleep,
            quantised=bool(model.quantization),
            multimodal=model.is_multimodal_model,
            steps_on_demand=not vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING,
            lockstep=_lockstep(self.vllm_config.parallel_config),
            stale_connectors=[connector.name for connector in connectors if connector.goes_stale],
            shared_connectors=[connector.name for connector in connectors if connector.is_shared],
        ).model_dump()

    def checkpoint_engine_drained(self: Any) -> None:
        """The engine has been told to finish its requests. This update's load is refused if one was left preempted."""
        Preemptions.of(self).forbidden = True

    def checkpoint_engine_state(self: Any) -> str:
        """This worker's id, and whether its weights are complete."""
        holding = _receiver(self).record.holding
        return state_of(holding.worker, holding.is_whole)

    def checkpoint_engine_undo_adapter(self: Any) -> None:
        """Go back to the adapter that the last update replaced."""
        Adapters.of(self).undo()

    def checkpoint_engine_free_adapters(self: Any, listed: list[str] | None, is_idle: bool) -> list[str]:
        """Free unloaded adapters, and return those that must stay for now. `listed` are those that a server serves."""
        if getattr(self.model_runner, "lora_manager", None) is None:
            return []
        if listed is not None:
            Adapters.of(self).note_listed(listed)
        return Adapters.of(self).free_unloaded(is_idle)


def watch(worker: Any) -> None:
    """Begin to follow what vLLM itself does to a worker's weights."""
    lifecycle.Sleep.of(worker)
    Preemptions.of(worker)
    _receiver(worker)


def _has_no_weights(worker: Any) -> bool:
    """Whether a worker that started on dummy weights has loaded none since, or has lost them in a sleep."""
    record = _receiver(worker).record
    # The state is read first, since another thread may commit what has been loaded.
    return (record.state is not State.LOADED and record.content == Content()) or lifecycle.Sleep.of(worker).discarded


def _receiver(worker: Any) -> Receiver:
    if "_checkpoint_engine_receiver" not in vars(worker):
        made = worker._checkpoint_engine_receiver = Receiver()

        def reloaded(*args: object, **options: object) -> None:
            sources = *args[:2], options.get("weights_iterator"), options.get("weights_path")
            made.forget_weights(from_own_files=all(source is None for source in sources))

        def transferred(*args: object, **options: object) -> None:
            if worker.vllm_config.weight_transfer_config.backend != BACKEND:
                made.forget_weights(from_own_files=False)
                lifecycle.Sleep.of(worker).discarded = False

        lifecycle.after_each_call(worker, "reload_weights", reloaded)
        lifecycle.after_each_call(worker, "finish_weight_update", transferred)
    receiver: Receiver = worker._checkpoint_engine_receiver
    return receiver


def take_update(
    worker: Any, address: str, draft: Module | None, draft_only: bool = False, make_room: bool = False
) -> str:
    """Load the worker's model, `draft` or both. Returns the version, or nothing if the call only asked about them."""
    with _loader(worker, draft, draft_only, make_room) as loader:
        # The record is the main model's, which an update of the draft model alone does not change.
        return (receive if draft_only else _receiver(worker).receive)(address, worker.device.index, loader)


@contextmanager
def _loader(worker: Any, draft: Module | None, draft_only: bool = False, make_room: bool = False) -> Iterator[Loader]:
    from vllm.config import set_current_vllm_config

    models, device = Models(worker, draft, draft_only), worker.device
    with set_current_vllm_config(worker.vllm_config), torch.no_grad(), ExitStack() as loan:
        # The KV cache is lent no sooner than the first bucket, so that the ring cannot take its memory.
        borrow = cache(lambda: make_room and loan.enter_context(lifecycle.kv_cache_lent(worker)))

        def choose(catalogue: Catalogue, only: Ints | None) -> Choice:
            Preemptions.of(worker).require_allowed()
            return models.choose(catalogue, only)

        def load(bucket: Bucket) -> None:
            borrow()
            models.load(bucket)

        try:
            yield Loader(choose, load, models.finish, models.survey)
        finally:
            models.abandon()
            if device.type == "cuda":
                torch.cuda.empty_cache()  # A trainer may share this GPU.


def _refresh(worker: Any, was_discarded: bool) -> None:
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(worker.vllm_config):
        lifecycle.refresh(worker.model_runner, was_discarded)


def _lockstep(parallel: Any) -> Lockstep | None:
    """The data-parallel replicas that step together with this one, if any.

    A dense model's replicas each see a data-parallel size of 1, and those of an external launcher pause separately.
    """
    if parallel.data_parallel_size == 1 or parallel.distributed_executor_backend == "external_launcher":
        return None
    address = f"{parallel.data_parallel_master_ip}:{parallel.data_parallel_master_port}"
    return Lockstep(address=address, workers=parallel.world_size * parallel.data_parallel_size)


def address_for(worker: Any, zmq_handles: Handles) -> str:
    handles: dict[str, str] = dict(zmq_handles)  # type: ignore[arg-type]
    parallel = worker.vllm_config.parallel_config
    if len(handles) == 1 and parallel.distributed_executor_backend == "external_launcher":
        return choose_address(handles, worker.device, 0, 1)  # Each of its workers has an `LLM` to itself.
    replica: int = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    return choose_address(handles, worker.device, replica * parallel.world_size + worker.rank, parallel.world_size)
