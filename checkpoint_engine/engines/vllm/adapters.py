"""LoRA adapters that a vLLM worker has been given from memory.

vLLM loads an adapter from its path whenever it finds it absent, as after an eviction or a sleep. So the worker keeps
each one's tensors, and vLLM's manager is made to load those for that name. A request for an adapter that has
been freed would kill the engine, so one that was unloaded is kept while a request that names it may still be waiting.
"""

import time
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.incoming_adapter import AdaptedLayer, IncomingAdapter
from checkpoint_engine.engines.vllm.contract import IN_MEMORY
from checkpoint_engine.engines.vllm.releases.lifecycle import OnePerWorker, after_each_call
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout.catalogue import Catalogue

_PEFT = "base_model.model."
_UNLOADED_KEPT_S = 1800.0  # In a busy engine, from the unloading or from the last request that ran with it.
_serials = count()


class _Adapter(NamedTuple):
    tensors: dict[str, Tensor]  # On the host, named as in PEFT's files. The scaling has been multiplied into B.
    rank: int
    serial: int


class Adapters(OnePerWorker):
    """One worker's adapters from memory, by the names that requests use."""

    def __init__(self, worker: Any) -> None:
        manager: Any = getattr(worker.model_runner, "lora_manager", None)
        if manager is None:
            raise UsageError("the engine serves no adapters: start vLLM with --enable-lora")
        self.manager: Any = manager
        self._current: dict[str, _Adapter] = {}
        self._loaded: dict[int, tuple[str, int]] = {}  # By vLLM's adapter id: the name, and the serial of its tensors.
        self._listed: set[str] = set()  # The adapters that a server has listed at some time.
        self._unloaded: dict[str, float] = {}  # When each was unloaded, or last used since.
        self._undo: tuple[str, _Adapter | None] | None = None
        self._add, self._load, self._add_by_request = manager.add_adapter, manager._load_adapter, worker.add_lora
        manager.add_adapter, manager._load_adapter, worker.add_lora = self._add_current, self._load_current, self._asked
        after_each_call(worker, "remove_lora", self._removed)

    def _asked(self, request: Any) -> Any:
        """Wraps `add_lora`. An adapter from a file replaces the one that was given from memory under that name."""
        if request.lora_path != IN_MEMORY:
            self._current.pop(request.lora_name, None)
        self._unloaded.pop(request.lora_name, None)
        return self._add_by_request(request)

    def _removed(self, lora_id: int) -> None:
        """Follows `remove_lora`, with which an engine object unloads an adapter."""
        name, _ = self._loaded.pop(lora_id, (None, 0))
        if name is not None and name in self._current and all(name != other for other, _ in self._loaded.values()):
            self._unloaded[name] = time.monotonic()

    def note_listed(self, names: Collection[str]) -> None:
        """A server tells its workers nothing when it unloads an adapter, so they are given the names that it lists."""
        for name in self._listed.difference(names):
            self._unloaded.setdefault(name, time.monotonic())
        for name in names:
            self._unloaded.pop(name, None)
        self._listed.update(names)

    def free_unloaded(self, is_idle: bool) -> list[str]:
        """Free the unloaded adapters.

        Returns the names of those that are kept, since a waiting request may need them.
        """
        for name, since in list(self._unloaded.items()):
            if is_idle or name not in self._current or time.monotonic() - since >= _UNLOADED_KEPT_S:
                del self._unloaded[name]
                self._listed.discard(name)
                self._current.pop(name, None)
                for number in [number for number, (loaded, _) in self._loaded.items() if loaded == name]:
                    self._evict(number)
        if self._undo is not None and self._undo[0] not in self._current:
            self._undo = None
        return list(self._unloaded)

    def _evict(self, number: int) -> None:
        self.manager.remove_adapter(number)
        self.manager._adapter_manager._last_mapping = None  # The reloaded adapter may get another slot.
        self._loaded.pop(number, None)

    def _add_current(self, request: Any) -> Any:
        """Evict the adapter if it is stale. vLLM calls this before every step, for each adapter in the batch."""
        name, number = request.lora_name, request.lora_int_id
        wanted = (name, self._current[name].serial) if name in self._current else None
        if self._loaded.get(number) != wanted:
            self._evict(number)
            self._loaded.update({number: wanted} if wanted else {})
        # A server refuses new requests for an unloaded adapter, but the user of an `LLM` may go on naming it.
        if self._unloaded.pop(name, None) is not None and name in self._listed:
            self._unloaded[name] = time.monotonic()
        return self._add(request)

    def _load_current(self, request: Any) -> Any:
        current = self._current.get(request.lora_name)
        return self._load(request) if current is None else self._build(current, request.lora_int_id)

    def _build(self, adapter: _Adapter, number: int) -> Any:
        from vllm.lora.peft_helper import PEFTHelper

        config = PEFTHelper.from_dict({"r": adapter.rank, "lora_alpha": adapter.rank, "target_modules": []})
        return self.manager._lora_model_cls.from_lora_tensors(
            number, adapter.tensors, config, "cpu", self.manager.lora_config.lora_dtype, weights_mapper=self.mapper
        )

    @property
    def mapper(self) -> Any:
        """vLLM's mapper that renames a checkpoint's layers to the model's, without fusing them."""
        mapper: Any = getattr(self.manager._adapter_manager.model, "hf_to_vllm_mapper", None)
        return mapper.get_rename_mapper() if hasattr(mapper, "get_rename_mapper") else mapper

    def begin(self) -> None:
        self._undo = None

    def replace(self, name: str, adapter: _Adapter) -> None:
        if adapter.tensors:
            self._build(adapter, 1)  # A trial build, so that a bad adapter fails the update and not a request.
        self._undo = name, self._current.get(name)
        self._current[name] = adapter
        self._unloaded.pop(name, None)

    def undo(self) -> None:
        """Take back the last update, if it came as far as `replace`."""
        if self._undo is not None:
            (name, previous), self._undo = self._undo, None
            self._current.pop(name, None)
            self._current.update({name: previous} if previous else {})


class AdapterUpdate:
    """One update of an adapter. The constructor raises unless it fits, and nothing changes before `finish`."""

    def __init__(self, worker: Any, name: str, catalogue: Catalogue, selected: Ints | None) -> None:
        self._adapters = Adapters.of(worker)
        self.incoming = IncomingAdapter(name, catalogue, selected, self._adapters.manager.lora_config.max_lora_rank)
        self._names = self._place(worker.vllm_config.model_config.use_mla)
        self._adapters.begin()

    def _place(self, uses_mla: bool) -> dict[AdaptedLayer, str]:
        """The name by which the engine knows each layer. Raises for unknown ones, which vLLM would silently skip."""
        from vllm.model_executor.models.utils import is_pp_missing_parameter

        manager, mapper = self._adapters.manager._adapter_manager, self._adapters.mapper
        homes = {name: name for name in manager.modules}
        homes |= {part: packed for packed, parts in manager.packed_modules.items() for part in parts}

        def own_name(layer: str) -> str:
            return ((mapper._map_name(f"{layer}.") if mapper else f"{layer}.") or "")[:-1]

        known_as, unknown = {}, []
        for layer in self.incoming.layers:
            names = [layer.name, layer.alias]
            known_as[layer] = next((name for name in names if own_name(name) in homes), layer.name)
            if (home := homes.get(own_name(known_as[layer]))) is None:
                if not any(is_pp_missing_parameter(f"{own_name(name)}.", manager.model) for name in names):
                    unknown.append(repr(layer.name))
            elif not _fits(manager.modules[home], layer.inputs, layer.outputs):
                raise layer.wrong_size()
            elif uses_mla and _is_absorbed(home, manager.modules[home]):
                raise MismatchError(
                    f"the engine would decode without the adapter of {layer.name!r}: publish the model merged"
                )
        if unknown:
            raise MismatchError(f"the engine applies no adapter to {name_some(unknown)}: publish the model merged")
        return known_as

    def finish(self) -> None:
        tensors = {
            f"{_PEFT}{self._names[layer]}.{part}": factor
            for layer, *factors in self.incoming.factors(self._adapters.manager.lora_config.lora_dtype)
            for part, factor in zip(layer.parts, factors, strict=True)
        }
        self._adapters.replace(self.incoming.name, _Adapter(tensors, self.incoming.rank, next(_serials)))


def _is_absorbed(name: str, wrapper: Any) -> bool:
    """Latent attention decodes with a copy of this layer's weight, to which only later releases add an adapter."""
    return name.endswith(".kv_b_proj") and not hasattr(wrapper, "apply_mla_absorbed_kv_b_lora")


def _fits(wrapper: Any, inputs: int, outputs: int) -> bool:
    """Whether a layer, or a run of those that are fused in it, has these sizes before it is divided among workers."""
    if hasattr(layer := wrapper.base_layer, "org_vocab_size"):  # An embedding, or what applies the head.
        return {inputs, outputs} == {layer.org_vocab_size, getattr(layer, "embedding_dim", 0) or wrapper.hidden_size}
    if not hasattr(layer, "input_size"):
        return True  # This is a layer of experts, whose format vLLM checks.
    parts = getattr(layer, "output_sizes", None) or [layer.output_size]
    # The layer's own sizes include KV heads that are replicated across workers.
    if hasattr(layer, "total_num_kv_heads"):
        heads = layer.total_num_kv_heads
        parts = [parts[0], heads * layer.head_size, heads * getattr(layer, "v_head_size", layer.head_size)]
    runs = {sum(parts[low:high]) for high in range(len(parts) + 1) for low in range(high)}
    return inputs == layer.input_size and outputs in runs
