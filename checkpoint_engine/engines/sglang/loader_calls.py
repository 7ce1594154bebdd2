"""Give an SGLang model's own loader the tensors that a replay of plain copies cannot load."""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.sglang.copy_back import keeping_addresses
from checkpoint_engine.engines.sglang.loadable import LoadableModel
from checkpoint_engine.engines.sglang.staged import StagedLayer
from checkpoint_engine.engines.tracing.dry_run import Recording
from checkpoint_engine.engines.tracing.trace import Trace, widened
from checkpoint_engine.transports.buckets import Weights

_EXPERT = re.compile(r"(?<=experts\.)\d+")


@dataclass(frozen=True)
class StagedTrace(Trace):
    """A trace, and what the calls of the loader need.

    Attributes:
        sources: For each staged layer that the loader fills, the tensors that fill it.
        throughout: Staged layers that any call may read or write. They stay staged from the first call to the last.
        last: The tensors from which the loader derives others, such as `w_kc`. They come together in the last call, so
            that it derives from new values alone, as in a normal load.
        adopted: Tensors that the loader may keep as a layer's own, and so cannot be given in a bucket's memory.
        reassigned: The other layers whose tensors the loader may replace.
        is_known: False if the loader could not be traced. All is then loaded in place, and SGLang processes it there.
    """

    sources: Mapping[str, Set[str]] = field(default_factory=dict)
    throughout: Set[str] = frozenset()
    last: Set[str] = frozenset()
    adopted: Set[str] = frozenset()
    reassigned: Set[str] = frozenset()
    is_known: bool = True

    @classmethod
    def planned(cls, trace: Trace, recording: Recording, model: LoadableModel) -> "StagedTrace":
        recorder, names = recording.recorder, {number: tensor.name for number, tensor in trace.for_loader.items()}
        all_experts = defaultdict[str, set[str]](set)  # Load balancing may bring any expert to this worker.
        for name in names.values():
            all_experts[_EXPERT.sub("", name)].add(name)

        def sources_of(*layers: str) -> set[str]:
            numbers = (number for layer in layers for number in recorder.sources_of.get(layer, ()))
            kinds = {_EXPERT.sub("", names[number]) for number in numbers if number in names}
            return {name for kind in kinds for name in all_experts[kind]}

        changed = {effect[0] for effect in recording.effects if isinstance(effect, tuple)}
        assigned = {name for name, layer in model.layers.items() if layer in changed}
        replaced = {target.layer for target in recording.replaced}
        filled = ({t.layer for t in recorder.written} | replaced) & (model.staged.keys() - trace.replayed.keys())
        sources = {layer: sources_of(layer) for layer in filled}
        throughout = {name for name in filled if None in recorder.sources_of.get(name, ()) or not sources[name]}
        throughout |= filled & recorder.computed_directly
        # On some CPUs, an attention layer has no parameters, and repacks the tensors that the loader assigns to it.
        throughout |= {name for name in assigned & model.staged.keys() if not model.staged[name].parameters}
        last = {p for name in sources_of(*recorder.computed_directly) for p in trace.partners.get(name, [name])}
        return cls(
            **vars(trace),
            sources={layer: sources[layer] for layer in filled - throughout},
            throughout=throughout,
            last=last,
            adopted=sources_of(*replaced),
            reassigned=(assigned | replaced) - filled - throughout - model.shared,
        )

    def held_bytes(self, model: LoadableModel) -> int:
        """The memory that is taken until the last call."""
        last = (tensor for tensor in self.for_loader.values() if tensor.name in self.last)
        return sum(prod(t.shape) * t.dtype.itemsize for t in last) + sum(
            model.staged[n].nbytes for n in self.throughout
        )


class LoaderCalls:
    """One update's calls. A layer is staged when its first tensor comes, and processed after its last."""

    def __init__(self, model: LoadableModel, trace: StagedTrace, device: torch.device) -> None:
        self._model, self._trace, self._device = model, trace, device
        self._awaited = {layer: set(names) for layer, names in trace.sources.items()}
        self._layers_of = defaultdict[str, list[str]](list)
        for layer, names in trace.sources.items():
            for name in names:
                self._layers_of[name].append(layer)
        self._shapes = {tensor.name: tensor.shape for tensor in trace.for_loader.values()}
        self._open: dict[str, StagedLayer] = {}
        self._last: Weights = []

    def load(self, weights: Weights) -> None:
        trace = self._trace
        self._last += [(name, tensor.clone()) for name, tensor in weights if name in trace.last]
        self._call([(n, t.clone() if n in trace.adopted else t) for n, t in weights if n not in trace.last])

    def finish(self) -> None:
        last, self._last = self._last, []
        self._call(last)
        for name in [name for name in self._model.staged if name in self._open]:
            self._open.pop(name).process()

    def _whole(self, name: str, tensor: Tensor) -> Tensor:
        region = self._trace.slices.get(name)
        return widened(tensor, region, self._shapes[name]) if region else tensor

    def _call(self, weights: Weights) -> None:
        if not weights:
            return
        model, trace = self._model, self._trace
        filled = dict.fromkeys(layer for name, _ in weights for layer in self._layers_of.get(name, ()))
        for layer in {*filled, *trace.throughout} - self._open.keys():
            self._open[layer] = StagedLayer(layer, model.staged[layer], self._device, {})
        reassigned: list[Module] = [model.layers[name] for name in trace.reassigned]
        with keeping_addresses(reassigned), model.for_loader(self._open.values()):
            model.model.load_weights(model.head((name, self._whole(name, tensor)) for name, tensor in weights))  # type: ignore[operator]
        given = {name for name, _ in weights}
        for layer in filled:
            self._awaited[layer] -= given
            if not self._awaited[layer]:
                self._open.pop(layer).process()
