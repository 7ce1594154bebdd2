"""One of SGLang's schedulers as a worker of an update. `calls.py` calls its methods in all schedulers at once."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.runtime_context import get_exec, get_parallel

from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.engines.addresses import choose_address, device_id_of
from checkpoint_engine.engines.served_models import LayoutTraces
from checkpoint_engine.engines.sglang.adapters import Adapters
from checkpoint_engine.engines.sglang.caches import Storage, prepare_flush, transfer_kinds
from checkpoint_engine.engines.sglang.contract import WorkerDescription
from checkpoint_engine.engines.sglang.model_state import ModelState
from checkpoint_engine.engines.sglang.models import Models
from checkpoint_engine.errors import UsageError
from checkpoint_engine.update.address import OPENING, Address
from checkpoint_engine.update.record import State
from checkpoint_engine.update.worker.loader import NO_LOADER, Loader
from checkpoint_engine.update.worker.receiver import Receiver

_POLL_S, _VERDICT_S = 0.001, 1.0
_OTHER_UPDATE = "an update by SGLang's own routes has begun: end it with /end_weight_update"


class Worker:
    """A scheduler's part in updates. It holds all lasting state, since a server may have several tokenizer managers."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._updater = scheduler, scheduler.weight_updater
        self._runner, parallel = scheduler.tp_worker.model_runner, get_parallel()
        self.device = torch.empty(0, device=self._runner.device).device  # With its index, on a GPU.
        # With data-parallel attention, all ranks are in one tensor-parallel group. Plain replicas each have their own.
        self._replica_size = parallel.tp_size * parallel.pp_size
        replicas, replica = (1, 0) if parallel.attn_dp_enabled else (parallel.num_dp_ranks, parallel.dp_rank or 0)
        self.engine_size: int = replicas * self._replica_size
        self.position: int = replica * self._replica_size + parallel.pp_rank * parallel.tp_size + parallel.tp_rank
        self.receiver = Receiver()
        self._states = {runner.model: ModelState(runner) for _, runner in self._updater._select_runners()}
        self._traces: Recent[str, LayoutTraces] = Recent()
        self._is_held = False  # Whether the last pause was an update's.
        self.adapters = Adapters(scheduler, self.state_of(self._runner), self.receiver.record)

    @classmethod
    def of(cls, scheduler: Any) -> "Worker":
        if "_checkpoint_engine_worker" not in vars(scheduler):
            scheduler._checkpoint_engine_worker = cls(scheduler)
        worker: Worker = scheduler._checkpoint_engine_worker
        return worker

    def state_of(self, runner: Any) -> ModelState:
        return self._states[runner.model]

    def describe(self) -> dict[str, Any]:
        storage = Storage(self._scheduler)
        return WorkerDescription(
            device_id=device_id_of(self.device),
            holding=self.receiver.record.holding,
            quantised=bool(self._runner.model_config.quantization),
            asleep=self._is_asleep,
            is_held=self._is_held,
            shared_caches=[*storage.kinds, *transfer_kinds()],
            refusal=self._refusal() or storage.refusal,
            is_empty=self.is_empty(),
        ).model_dump()

    def _refusal(self) -> str:
        """SGLang looks at every layer for its own reasons to refuse, so the workers are asked before the pause."""
        if self._updater._session is not None:
            return _OTHER_UPDATE
        ours = (state.refusal for state in self._states.values())
        return self._updater._weight_update_error("update_weights_from_ipc") or next(filter(None, ours), "")

    def ask(self, handles: dict[str, str]) -> None:
        """Take a step of an update that changes no weight. The engine may be serving."""
        address = choose_address(handles, self.device, self.position, self._replica_size)
        if Address.parse(address).operation in OPENING:
            self.receiver.receive(address, self.device.index, NO_LOADER)
        else:
            with self.loader() as loader:
                self.receiver.receive(address, self.device.index, loader)

    def load(self, handles: dict[str, str]) -> None:
        address = choose_address(handles, self.device, self.position, self._replica_size)
        # A `req_func` asks for the operation "update", for which the frontend keeps requests away instead of pausing.
        if Address.parse(address).operation != "update" and not self._is_stopped:
            raise UsageError("someone else has resumed it since this update paused it")
        self._scheduler.wait_for_launched_forward()
        try:
            with self.loader() as loader:
                for state in self._states.values():
                    state.restore_optional()
                self.receiver.receive(address, self.device.index, loader)
        finally:
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # A trainer may share this GPU.

    @contextmanager
    def loader(self) -> Iterator[Loader]:
        if self._updater._session is not None:
            raise UsageError(_OTHER_UPDATE)
        if self._is_asleep:
            raise UsageError("the engine has released its weights' memory: resume that, or pass wake=True")
        with torch.no_grad(), closing(Models(self._updater, self.state_of, self._traces)) as models:
            yield self.adapters.beside(Loader(models.choose, models.load, models.finish, models.survey))

    @property
    def _is_stopped(self) -> bool:
        """While its KV cache is released, a scheduler runs no request, and puts off every pause."""
        return self._scheduler.pause_state.paused or not self._has_kv_cache

    @property
    def _is_asleep(self) -> bool:
        return GPU_MEMORY_TYPE_WEIGHTS in self._updater.offload_tags

    @property
    def _has_kv_cache(self) -> bool:
        return GPU_MEMORY_TYPE_KV_CACHE not in self._updater.offload_tags

    def caches(self) -> tuple[bool, bool]:
        """Whether it has a cache in memory, and whether it has one in storage."""
        return self._has_kv_cache, bool(Storage(self._scheduler).kinds)

    def progress(self) -> tuple[bool, bool, bool]:
        """The fields of `pausing.Progress`."""
        requests = (request for listed in self._scheduler.request_lists().values() for request in listed)
        has_begun = any(request.output_ids and not request.finished() for request in requests)
        return self._is_stopped, bool(self._scheduler.is_fully_idle(ignore_idle_batches=True)), has_begun

    def hold(self, was_paused: bool) -> bool:
        """Note that an update pauses the engine. Returns whether an earlier update had left it paused."""
        was_held, self._is_held = self._is_held and was_paused, self._is_held or not was_paused
        return was_held

    def drop_hold(self) -> None:
        self._is_held = False

    def may_update_resume(self) -> bool:
        if self._is_held:
            self.allow_resuming()
        return self._is_held

    def is_paused(self) -> bool:
        return bool(self._scheduler.pause_state.paused)

    def is_empty(self) -> bool:
        return self.state_of(self._runner).is_empty

    def allow_resuming(self) -> None:
        if self.is_empty():
            raise UsageError("the engine has no weights, so it stays paused until its first update")
        record, deadline = self.receiver.record, Deadline(_VERDICT_S)
        while record.state is State.LOADED and not deadline.expired:
            time.sleep(_POLL_S)  # The session's thread has yet to read whether the update is committed or given up.
        if record.state in (State.WRITING, State.TORN):
            raise UsageError("an update has failed halfway, so the engine stays paused until one succeeds")

    def prepare_flush(self) -> None:
        prepare_flush(self._scheduler)

    def clear_storage(self) -> None:
        Storage(self._scheduler).clear()

    def note_reload(self, has_succeeded: bool) -> None:
        """SGLang has loaded weights by its own means, or has tried to."""
        if has_succeeded or self.receiver.record.holding.is_whole:
            self.receiver.forget_weights(from_own_files=False)
        for state in self._states.values() if has_succeeded else ():
            state.note_reload()

    @contextmanager
    def releasing_memory(self) -> Iterator[None]:
        """Around a request to release memory. Without its memory saver, SGLang releases nothing."""
        features, at_risk = get_exec().features, []
        if self._updater.memory_saver_adapter.enabled and not (self._is_asleep or features.enable_weights_cpu_backup):
            for role, runner in self._updater._select_runners():
                if role == "target" or not features.enable_draft_weights_cpu_backup:
                    state, flag = self.state_of(runner), f"--enable-{'draft-' * (role != 'target')}weights-cpu-backup"
                    at_risk.append((state, flag, state.copy_optional()))
        yield
        for state, flag, copies in at_risk if self._is_asleep else ():
            state.lose(f"the engine has released their memory, and was not started with {flag}", copies)
