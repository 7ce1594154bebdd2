"""LoRA adapters that a vLLM worker has been given from memory.

vLLM loads an adapter from its path whenever it finds it absent, as after an eviction or a sleep. So the worker keeps
each one's tensors, and vLLM's manager is made to load those for that name. A request for an adapter that has
been freed would kill the engine, so one that was unloaded is kept while a request that names it may still be waiting.
"""

import time
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.vllm.contract import IN_MEMORY
from checkpoint_engine.engines.vllm.releases.lifecycle import OnePerWorker, after_each_call
from checkpoint_engine.errors import MismatchError, UsageError, name_some
from checkpoint_engine.layout.adapters import SCALING, AdapterTensor
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Weights
from checkpoint_engine.transports.needs import Choice, Needs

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
        self._listed: set[str] = set()  # The names that a server is known to have served.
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
        """A server tells its workers nothing when it unloads an adapter, so they are told which it still has."""
        for name in self._listed.difference(names):
            self._unloaded.setdefault(name, time.monotonic())
        for name in names:
            self._unloaded.pop(name, None)
        self._listed.update(names)

    def free_unloaded(self, is_idle: bool) -> list[str]:
        """Returns the names of those that a waiting request may still need."""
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
        # A server takes no new request for what it has unloaded, but an object's user may go on naming it.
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
        """What renames a checkpoint's layers to the model's, without fusing them."""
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
    """One update of an adapter. Nothing changes before `finish`."""

    def __init__(self, worker: Any, name: str) -> None:
        self._adapters, self._name = Adapters.of(worker), name
        self._received: dict[AdapterTensor, Tensor] = {}
        self._uses_mla = worker.vllm_config.model_config.use_mla
        self._names: dict[str, str] = {}  # For each of the adapter's layers, the name by which the engine knows it.
        self._rank = 0

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises unless every layer will be applied: vLLM itself skips in silence those that it does not know."""
        if selected is not None:
            raise UsageError("an adapter is replaced whole, so only= cannot be used")
        layers: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in zip(catalogue.names, catalogue.shapes, strict=True):
            if (parsed := AdapterTensor.parse(name)) is None or parsed.adapter != self._name:
                raise MismatchError(f"{name!r} is no tensor of the adapter {self._name!r}, and must go apart from it")
            layers.setdefault(parsed.layer, {})[parsed.part] = shape
            if parsed.part == SCALING:
                self._names[parsed.layer] = parsed.alias or parsed.layer
        if lacking := [layer for layer, parts in layers.items() if len(parts) != 3 or SCALING not in parts]:
            raise MismatchError(f"the adapter has only some tensors of {name_some(lacking)}")
        self._require_fit({layer: [parts[part] for part in sorted(parts)[:2]] for layer, parts in layers.items()})
        self._adapters.begin()
        return Choice(None, Needs(is_engine=True))

    def _require_fit(self, factors: dict[str, list[tuple[int, ...]]]) -> None:
        from vllm.model_executor.models.utils import is_pp_missing_parameter

        manager, mapper = self._adapters.manager._adapter_manager, self._adapters.mapper
        homes = {name: name for name in manager.modules}
        homes |= {part: packed for packed, parts in manager.packed_modules.items() for part in parts}

        def own_name(layer: str) -> str:
            return ((mapper._map_name(f"{layer}.") if mapper else f"{layer}.") or "")[:-1]

        unknown = []
        for layer, ((rank, inputs), (outputs, _)) in factors.items():
            self._rank = max(self._rank, rank)
            # A loader may rename the files' layers by hand, where `mapper` does not show it, and to the module's names.
            names = [layer, self._names[layer]]
            self._names[layer] = next((name for name in names if own_name(name) in homes), layer)
            if (home := homes.get(own_name(self._names[layer]))) is None:
                if not any(is_pp_missing_parameter(f"{own_name(name)}.", manager.model) for name in names):
                    unknown.append(repr(layer))
            elif not _fits(manager.modules[home], inputs, outputs):
                raise MismatchError(f"the adapter of {layer!r} is for a layer of another size than the engine's")
            elif self._uses_mla and _is_absorbed(home, manager.modules[home]):
                raise MismatchError(
                    f"the engine would decode without the adapter of {layer!r}: publish the model merged"
                )
        if unknown:
            raise MismatchError(f"the engine applies no adapter to {name_some(unknown)}: publish the model merged")
        if self._rank > (most := self._adapters.manager.lora_config.max_lora_rank):
            raise MismatchError(f"the adapter has rank {self._rank}, but the engine's --max-lora-rank is {most}")

    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            if parsed := AdapterTensor.parse(name):
                self._received[parsed._replace(alias="")] = tensor.to("cpu", copy=True)

    def finish(self) -> None:
        tensors, dtype = {}, self._adapters.manager.lora_config.lora_dtype
        for key, tensor in self._received.items():
            if key.part.removesuffix(".weight").endswith("B"):
                tensor = tensor.float() * float(self._received[key._replace(part=SCALING)].view(torch.float64))
            if key.part != SCALING:
                tensors[f"{_PEFT}{self._names[key.layer]}.{key.part}"] = tensor.to(dtype)
        self._adapters.replace(self._name, _Adapter(tensors, self._rank, next(_serials)))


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
