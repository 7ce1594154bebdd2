"""LoRA adapters that an SGLang worker has been given from memory.

A request carries its adapter's id from the moment that it is admitted. So a new adapter takes the id of the one that it
replaces, and requests that were kept in flight go on with it. There is no file to read it from again, so the worker
keeps it when a tokenizer manager evicts it, and `adapter_names.py` finds it here when a request next names it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import TENSOR_LORA_PATH

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.incoming_adapter import IncomingAdapter
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.model_state import ModelState
from checkpoint_engine.errors import MismatchError, UsageError
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.record import Record
from checkpoint_engine.update.worker.loader import Loader


class _Replaced(NamedTuple):
    """What an update has replaced."""

    ref: Any
    adapter: Any  # None if the name was new.
    was_from_memory: bool
    writer: object


class Adapters:
    """One worker's adapters from memory. `base` is the state of the model that they adapt."""

    def __init__(self, scheduler: Any, base: ModelState, record: Record) -> None:
        self._scheduler, self._base, self._record = scheduler, base, record
        self._manager = scheduler.tp_worker.model_runner.lora_manager if scheduler.enable_lora else None
        self._refs: dict[str, Any] = {}  # SGLang's `LoRARef`, by name.
        self._replaced: _Replaced | None = None
        if self._manager is not None:
            around(self._manager, "unload_lora_adapter")(self._keep_if_from_memory)

    @property
    def _lora(self) -> Any:
        if self._manager is None:
            raise UsageError(
                "the engine serves no adapters: start SGLang with --enable-lora, --max-lora-rank and "
                "--lora-target-modules, or leave out adapter="
            )
        return self._manager

    def _keep_if_from_memory(self, unload: Callable[[Any], Any], ref: Any) -> Any:
        is_kept = any(ref.lora_id == own.lora_id for own in self._refs.values())
        return self._lora.create_lora_update_result(success=True) if is_kept else unload(ref)

    def beside(self, models: Loader) -> Loader:
        """A loader that takes an adapter itself, and gives any other checkpoint to `models`."""
        chosen = models

        def choose(catalogue: Catalogue, selected: Ints | None) -> Choice:
            nonlocal chosen
            name = adapter_in(catalogue.names)
            chosen = models if name is None else self._loader(name, catalogue, selected)
            return chosen.choose(catalogue, selected)

        def load(bucket: Bucket) -> None:
            chosen.run(bucket)

        return Loader(choose, load, lambda: chosen.post_hook and chosen.post_hook(), models.survey)

    def _loader(self, name: str, catalogue: Catalogue, selected: Ints | None) -> Loader:
        """Raises unless the adapter fits. Nothing changes before the post-hook."""
        from checkpoint_engine.engines.sglang.adapter_layers import Placement  # It imports SGLang's LoRA kernels.

        self.require_servable(name)
        incoming = IncomingAdapter(name, catalogue, selected, self._lora.max_lora_rank)
        placement, ref, self._replaced = Placement(self._lora, incoming), self._ref_for(name), None
        return Loader(
            choose=lambda catalogue, selected: Choice(None, Needs(is_engine=True)),
            run=lambda bucket: incoming.load(bucket.weights()),
            post_hook=lambda: self._replace(ref, placement.build(ref.lora_id)),
        )

    def require_servable(self, name: str) -> None:
        lora, ref = self._lora, self._ref_for(name)
        if lost := self._base.unreal(None):
            raise MismatchError(f"{lost}. First publish the base model, without adapter=")
        if ref.pinned and ref.lora_id not in lora.loras and lora.num_pinned_loras + 1 >= lora.max_device_loras:
            raise UsageError(
                "with data-parallel attention each adapter keeps a slot, and none is free: unload an adapter, or start "
                "SGLang with a larger --max-device-loras"
            )

    def _ref_for(self, name: str) -> Any:
        """A new name gets the same id in all workers."""
        lora_id = LoRARef.deterministic_id(name, TENSOR_LORA_PATH)
        new = LoRARef(lora_id=lora_id, lora_name=name, lora_path=TENSOR_LORA_PATH, pinned=self._lora.attn_dp_enabled)
        return next((ref for ref in self._lora.lora_refs.values() if ref.lora_name == name), new)

    def _replace(self, ref: Any, adapter: Any) -> None:
        previous = self._lora.loras.get(ref.lora_id)
        self._replaced = _Replaced(ref, previous, ref.lora_name in self._refs, self._record.writer)
        try:
            self._put(ref, adapter, is_from_memory=True)
        except Exception:
            self.undo()
            raise

    def _put(self, ref: Any, adapter: Any, is_from_memory: bool) -> None:
        """Empty the adapter's slot in the memory pool, and fill one anew unless `adapter` is None."""
        lora = self._lora
        self._scheduler.wait_for_launched_forward()
        for copying in lora.pending_lora_load_events.values():
            copying.synchronize()
        self._refs.pop(ref.lora_name, None)
        if not (result := lora.unload_lora_adapter(ref)).success:
            raise UsageError(f"SGLang could not unload the adapter: {result.error_message}")
        if adapter is None:
            return
        lora.configs[ref.lora_id], lora.loras[ref.lora_id], lora.lora_refs[ref.lora_id] = adapter.config, adapter, ref
        lora.num_pinned_loras += bool(ref.pinned)
        if is_from_memory:
            self._refs[ref.lora_name] = ref
        lora.fetch_new_loras({ref.lora_id})  # Now, since a failure in a request's step would end the engine.

    def undo(self) -> None:
        """Take back the last update, if it came as far as replacing anything."""
        if (replaced := self._replaced) is not None:
            self._replaced = None
            self._put(replaced.ref, replaced.adapter, replaced.was_from_memory)

    def find(self, name: str) -> tuple[str, bool, bool] | None:
        """The fields of `adapter_names.Found`, if the adapter of this name is from memory."""
        if (ref := self._refs.get(name)) is None:
            return None
        last = self._replaced
        is_new = last is not None and last.ref is ref and last.adapter is None and last.writer is self._record.writer
        return ref.lora_id, bool(ref.pinned), is_new

    def unload(self, name: str) -> None:
        if (ref := self._refs.get(name)) is not None:
            self._put(ref, None, is_from_memory=False)
            if self._replaced is not None and self._replaced.ref is ref:
                self._replaced = None
