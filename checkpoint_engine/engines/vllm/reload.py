"""Load buckets into a vLLM model that has already been loaded once."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

from torch.nn import Module

from checkpoint_engine.engines.tracing.replay import Replay, Replayer
from checkpoint_engine.engines.tracing.trace import Trace
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.engines.vllm.retained import RetainedTensors
from checkpoint_engine.transports.buckets import Bucket


class Reload:
    """One update of one model: the trace's plain copies, and the model's own loader for the rest.

    Nothing changes before the first `load`; after it, `finish` or `abandon` must follow.
    """

    def __init__(self, reloader: Reloader, trace: Trace, replayer: Replayer, shared: Set[Module]) -> None:
        """`shared` layers, such as a draft model's embeddings, are left to the model that owns them."""
        self._reloader, self._trace, self._shared = reloader, trace, shared
        self._layers = reloader.layers
        self._replay = Replay(trace, replayer, self._layers, reloader.process)
        self._retained: RetainedTensors | None = None
        self._begun = False

    def load(self, bucket: Bucket) -> None:
        """Load this model's regions of a bucket. The other regions are for another of the worker's models."""
        if not self._replay.takes_any(bucket):
            return
        if not self._begun:
            self._begin()
        self._replay.load(bucket)
        weights = self._replay.for_loader(bucket)
        if weights and self._retained:
            with _ignoring_weights(self._shared):
                self._reloader.load_weights(weights)
            self._retained.clone_views_of(weights)

    def _begin(self) -> None:
        self._begun = True
        names = self._layers if self._trace.loader_layers is None else self._trace.loader_layers | self._replay.staged
        self._reloader.begin(self._layers[name] for name in names)
        if self._trace.for_loader:
            self._retained = RetainedTensors(self._layers.values(), self._reloader.records())

    def finish(self) -> None:
        self._replay.require_finished()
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
