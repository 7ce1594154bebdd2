"""One rank's traced export of its chunks, cached for as long as they have the same modules and shapes."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.nn import Module

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import SourceError
from checkpoint_engine.models.conversions import Stored
from checkpoint_engine.models.megatron import export
from checkpoint_engine.models.megatron.adapters import Adapted, require_all_merged
from checkpoint_engine.models.megatron.chunks import process_groups
from checkpoint_engine.models.megatron.views import Views
from checkpoint_engine.sources.shards import Replicas

_FORM = attrgetter("__class__", "shape", "dtype")
_plans: WeakKeyDictionary[Module, "Plan"] = WeakKeyDictionary()  # By the first chunk.


def plan_for(chunks: list[Module], bridge: Any, exclude: list[str]) -> tuple["Plan", list[Tensor]]:
    """The cached plan or a new one, and the shards in the plan's order. No collective call is made."""
    plan = _plans.pop(chunks[0], None)
    shards = plan.shards_if_unchanged(chunks, bridge, exclude) if plan and plan.conversion.is_reusable else None
    if plan is None or shards is None:
        plan = Plan(chunks, bridge, exclude)
        _, shards = plan.read(chunks, bridge, exclude)
    if plan.conversion.is_reusable:
        _plans[chunks[0]] = plan
    return plan, shards


class Plan:
    """How this rank's shards become checkpoint tensors. It holds weak references to modules, and no shard.

    Attributes:
        replicas: For each shard, by its name in the whole model: the data-parallel ranks that have the same one.
        of_experts: The shards that Megatron divides among its expert groups, and not its ordinary ones.
        adapted: The shards that have an adapter.
    """

    def __init__(self, chunks: list[Module], bridge: Any, exclude: list[str]) -> None:
        tasks, groups = export.tasks_of(bridge, chunks, exclude), process_groups(chunks[0])
        shards = {name: _plain(name, task.param_weight) for name, task in tasks.items()}
        self.conversion = export.traced(bridge, chunks, tasks)
        self.adapted = {name: place for name, task in tasks.items() if (place := Adapted.of(task))}
        require_all_merged(self.adapted.values(), chunks, exclude)
        self.of_experts = {name for name, task in tasks.items() if _is_expert(task)}
        dense = Replicas(groups.dp_cp.rank(), groups.dp_cp.size(), "dense")
        sparse = Replicas(groups.expt_dp.rank(), groups.expt_dp.size(), "experts")
        self.replicas = {name: sparse if name in self.of_experts else dense for name in tasks}

        unadapted = {name: replicas for name, replicas in self.replicas.items() if name not in self.adapted}
        own = [stored for stored in self.conversion.stored if self._is_own(stored, groups)]
        self.views = Views(self.conversion, own, shards, unadapted)

        modules = [module for chunk in chunks for module in chunk.modules()]
        places = ((id(table), name) for table in _tables_of(modules) for name in table)
        positions = {place: position for position, place in enumerate(places)}
        self._modules, self._positions = list(map(ref, modules)), [positions[_place(task)] for task in tasks.values()]
        self._signature, _ = self.read(chunks, bridge, exclude)

    def _is_own(self, stored: Stored, groups: Any) -> bool:
        """Whether this rank sends a tensor.

        One that is replicated across tensor-parallel ranks is sent by the first of them, as in Megatron's own
        checkpoints.
        """
        if stored.communicates:
            return True
        if not stored.sources:
            return not groups.tp.rank() and not groups.dp_cp.rank()
        gathered_by = self.conversion.gathered_by
        return any(
            (groups.expt_tp if source in self.of_experts else groups.tp).rank() == 0
            or any(group is not groups.ep for group in gathered_by.get(source, ()))
            for source in stored.sources
        )

    def shards_if_unchanged(self, chunks: list[Module], bridge: Any, exclude: list[str]) -> list[Tensor] | None:
        try:
            signature, shards = self.read(chunks, bridge, exclude)
        except (AttributeError, IndexError):  # A module or a parameter has gone.
            return None
        return shards if signature == self._signature else None

    def read(self, chunks: list[Module], bridge: Any, exclude: list[str]) -> tuple[object, list[Tensor]]:
        """All that the plan depends on, and the shards. There are thousands of modules, so the loops run in C."""
        modules = list(map(ref.__call__, self._modules))
        children = chain.from_iterable(map(dict.values, map(attrgetter("_modules"), modules)))
        tables = _tables_of(modules)
        shards = list(map(list(chain.from_iterable(map(dict.values, tables))).__getitem__, self._positions))
        structure = list(map(id, chain(chunks, children))), list(chain.from_iterable(tables))
        return (ref(bridge), exclude, structure, list(map(_FORM, shards)), list(map(Tensor.stride, shards))), shards


def _tables_of(modules: Sequence[Any]) -> list[dict[str, Any]]:
    """The dicts in which these modules have parameters or buffers."""
    return list(filter(None, chain(map(attrgetter("_parameters"), modules), map(attrgetter("_buffers"), modules))))


def _place(task: Any) -> tuple[int, str]:
    """The id of the module's dict of parameters or buffers that holds a task's tensor, and the tensor's key in it."""
    module, name = task.megatron_module, task.param_name.rpartition(".")[2]
    return id(module._parameters if name in module._parameters else module._buffers), name


def _is_expert(task: Any) -> bool:
    return bool(task.mapping.is_expert) or not getattr(task.param_weight, "allreduce", True)


def _plain(name: str, shard: Tensor) -> Tensor:
    if type(shard) not in PLAIN_TENSORS or getattr(shard, "is_gtp_weight_remat", False):
        raise SourceError(
            f"{name!r} is a {type(shard).__name__} that is quantised or sharded further, so it cannot be read where it "
            "lies: publish bridge.export_hf_weights(chunks) instead"
        )
    return shard
