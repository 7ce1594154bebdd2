"""One step's reading of Megatron's chunks."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

from torch.nn import Module

from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout.adapters import MergeMark, ending
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.models.megatron.adapters import Adapter, merged
from checkpoint_engine.models.megatron.chunks import finish_param_gather, process_groups, unwrapped
from checkpoint_engine.models.megatron.export import config_of
from checkpoint_engine.models.megatron.plan import plan_for
from checkpoint_engine.models.megatron.views import as_weight
from checkpoint_engine.models.weight import Weight
from checkpoint_engine.sources.memory.tensors import require_all_data


class MegatronModel:
    """Megatron's chunks as checkpoint tensors. The constructor is not collective, and raises for what cannot be sent.

    Attributes:
        read_early: The shards and the adapters' factors, by name.
        gathers_among: How many ranks must read `pairs` together: all ranks of the model.
    """

    def __init__(self, chunks: Sequence[Module], bridge: Any, exclude: list[str]) -> None:
        self._wrapped, bare = chunks, unwrapped(chunks)
        self._plan, shards = plan_for(bare, bridge, exclude)
        self._shards = dict(zip(self._plan.replicas, shards, strict=True))
        groups = process_groups(bare[0])
        self._adapters: dict[str, Adapter] = {}
        self.read_early = dict(self._shards)
        for name, place in self._plan.adapted.items():
            group = groups.expt_tp if name in self._plan.of_experts else groups.tp
            if adapter := Adapter.of(place, bare, self._shards[name], group):
                self._adapters[name] = adapter
                self.read_early[f"{name}'s LoRA A"] = adapter.down.pieces[0].tensor
                self.read_early[f"{name}'s LoRA B"] = adapter.up.pieces[0].tensor
        try:
            require_all_data(list(self.read_early), list(self.read_early.values()))
        except SourceError as error:
            raise SourceError(f"{error}. Load the offloaded parameters back first") from None
        self.gathers_among = prod(group.size() for group in (groups.tp, groups.pp, groups.dp_cp))
        is_tied = getattr(getattr(bare[0], "config", None), "share_embeddings_and_output_weights", None)
        is_tied = getattr(bare[0], "share_embeddings_and_output_weights", False) if is_tied is None else is_tied
        self.config = ModelConfig.of(config_of(bridge), bool(is_tied))

    def pairs(self) -> Iterator[tuple[str, Any]]:
        """As `MergedModel.pairs`. Collective with `overlap_param_gather`, adapters, or a rule that must be replayed."""
        finish_param_gather(self._wrapped)
        plan, computed = self._plan, merged(self._adapters, self._shards)

        def weight(name: str) -> Weight:
            return as_weight(computed[name] if name in computed else self._shards[name].detach(), plan.replicas[name])

        yield from plan.views.pairs(list(self._shards.values()))
        yield from plan.conversion.pairs(lambda name: weight(name).value, weight, plan.views.others)

    def mark(self) -> MergeMark | None:
        """None unless adapters are merged."""
        if not self._adapters:
            return None
        changed = (s for s in self._plan.conversion.stored if not self._adapters.keys().isdisjoint(s.sources))
        return MergeMark(merged=tuple({ending(stored.names[0]) for stored in changed}))

    def stored_names(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Always empty: `only=` takes the checkpoint's names, since Megatron numbers layers anew in each chunk."""
        return {}
