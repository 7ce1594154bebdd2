"""Load buckets into a vLLM model that has already been loaded once."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.replay import Replay, Replayer
from checkpoint_engine.engines.tracing.trace import Trace
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader, is_tested_release
from checkpoint_engine.engines.vllm.retained import RetainedTensors
from checkpoint_engine.transports.buckets import Bucket, Weights


class Reload:
    """One update of one model: the trace's plain copies, and the model's own loader for the rest.

    Nothing changes before the first `load`; after it, `end_loading` and `finish` must follow, or `abandon`.
    """

    def __init__(self, reloader: Reloader, trace: Trace, replayer: Replayer, shared: Set[Module]) -> None:
        """`shared` layers, such as a draft model's embeddings, are left to the model that owns them."""
        self._reloader, self._trace, self._shared = reloader, trace, shared
        self._layers = reloader.layers
        self._replay = Replay(trace, replayer, self._layers, self._process)
        self._retained: RetainedTensors | None = None
        self._begun = False
        self._layer_numbers = np.empty(0, np.int64)  # For each of the checkpoint's tensors, its layer's number.

    def load(self, bucket: Bucket) -> None:
        """Load this model's regions of a bucket. The other regions are for another of the worker's models."""
        if not self._replay.takes_any(bucket):
            return
        if not self._begun:
            self._begin()
        self._layer_numbers = bucket.views.catalogue.layer
        self._replay.load(bucket)
        for weights in self._calls(self._replay.for_loader(bucket)):
            if self._retained is None:  # An untested release of vLLM may keep a bucket's tensors anywhere.
                weights = [(name, tensor.clone()) for name, tensor in weights]
            with _ignoring_weights(self._shared):
                self._reloader.load_weights(weights)
            if self._retained is not None:
                self._retained.clone_views_of(weights)

    def _process(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if collectives := self._reloader.collectives:
            collectives.current = int(self._layer_numbers[self._trace.replayed[name].sources].max())
        self._reloader.process(self._layers[name], tensors)

    def _calls(self, weights: Weights) -> Iterator[Weights]:
        """The tensors of each call of the loader. Collective layers must know which layer's tensors completed them."""
        if not (collectives := self._reloader.collectives):
            yield from [weights] if weights else []
            return
        calls: dict[int, Weights] = {}
        for name, tensor in weights:
            calls.setdefault(self._last_layers[name], []).append((name, tensor))
        for collectives.current in sorted(calls):
            yield calls[collectives.current]

    @cached_property
    def _last_layers(self) -> dict[str, int]:
        """For each tensor that goes to the loader, the last layer among those that must come in the same call."""
        found = {tensor.name: self._layer_numbers.item(number) for number, tensor in self._trace.for_loader.items()}
        for group in {id(group): group for group in self._trace.partners.values()}.values():
            found |= dict.fromkeys(group, max(map(found.__getitem__, group)))
        return found

    def _begin(self) -> None:
        self._begun = True
        names = self._layers if self._trace.loader_layers is None else self._trace.loader_layers | self._replay.staged
        self._reloader.begin(self._layers[name] for name in names)
        reached = [self._layers[name] for name in self._trace.reached_directly]
        self._reloader.put_in_memory(reached)
        if self._trace.for_loader and is_tested_release():
            self._retained = RetainedTensors(self._layers.values(), self._reloader.records(), reached)

    def end_loading(self) -> None:
        """Check that all regions came, and hand over the layers that the loader wrote into directly."""
        self._replay.require_finished()
        self._reloader.collectives.current = len(self._layer_numbers) + 1
        self._reloader.process_those_in_memory()

    def finish(self) -> None:
        if self._begun:
            self._stop_watching()
            self._reloader.finish()
            self._begun = False

    def abandon(self) -> None:
        if self._begun:
            self._stop_watching()
            self._reloader.abandon()
            self._begun = False

    def _stop_watching(self) -> None:
        if self._retained is not None:
            self._retained.close()


@contextmanager
def _ignoring_weights(layers: Set[Module]) -> Iterator[None]:
    parameters: list[Any] = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    loaders = [(parameter, getattr(parameter, "weight_loader", None)) for parameter in parameters]
    for parameter in parameters:
        parameter.weight_loader = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for parameter, loader in loaders:
            if loader is not None:
                parameter.weight_loader = loader
            else:
                vars(parameter).pop("weight_loader", None)
