"""Whether an engine ties its output head to its embedding, and what follows from that for a checkpoint.

vLLM and SGLang give these layers' classes the same names.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.dry_run import Recording
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.catalogue import Catalogue

_EMBEDDING = re.compile(r"(embed(?!_out)|tok_emb|wte|shared)[^.]*\.weight$")


class Vocabulary:
    """A model's embeddings and heads, and those of a checkpoint's tensors that have their shape."""

    def __init__(self, layers: Mapping[str, Module], catalogue: Catalogue, not_its_own: tuple[str, ...] = ()) -> None:
        """Tensors whose names start with one of `not_its_own` are another model's."""
        found: dict[str, Any] = {
            path: layer for path, layer in layers.items() if _is_a(layer, "VocabParallelEmbedding")
        }
        self._heads = {path: layer for path, layer in found.items() if _is_a(layer, "ParallelLMHead")}
        self._embeddings = found.keys() - self._heads.keys()
        memory = {address for path in self._embeddings for address in _addresses(found[path])}
        self._tied_heads = {path for path, head in self._heads.items() if memory & _addresses(head)}
        shapes = {(layer.org_vocab_size, layer.embedding_dim) for layer in found.values()}
        outside_layers = np.flatnonzero(catalogue.layer == 0).tolist() if shapes else []
        fitting = ((catalogue.names[n], n) for n in outside_layers if catalogue.shapes[n] in shapes)
        self._numbers = {name: number for name, number in fitting if not name.startswith(not_its_own)}
        self._source_ties = catalogue.config.ties_head

    def _pairs(self) -> Iterator[tuple[str | None, str]]:
        """The names of each head in the checkpoint and of its embedding, which lies in the module that has the head."""
        embeddings = sorted(filter(_EMBEDDING.search, self._numbers), key=len)
        for head in self._numbers.keys() - embeddings:
            parent = "".join(f"{part}." for part in head.split(".")[:-2])
            yield next((name for name in embeddings if name.startswith(parent)), None), head

    def tied(self, recording: Recording | None, config: Any) -> tuple[tuple[str, str], ...]:
        """The embedding's and the head's tensor, if this worker computes its logits from the embedding alone."""
        if self._heads.keys() - self._tied_heads or not self._embeddings:
            return ()
        pairs = sorted((embedding, head) for embedding, head in self._pairs() if embedding)
        if self._tied_heads or not pairs:
            return tuple(pairs)
        if recording is None:
            return tuple(pairs) if getattr(config, "tie_word_embeddings", False) else ()
        # The model has no layer of the head's class. It may skip the head's tensor, or load it into another layer.
        elsewhere = {
            copy.source.tensor for copy in recording.recorder.copies if copy.target.layer not in self._embeddings
        }
        if not getattr(config, "tie_word_embeddings", False):
            elsewhere |= recording.opaque
        return tuple(pair for pair in pairs if self._numbers[pair[1]] not in elsewhere)

    def head_to_fill(self) -> "HeadFromEmbedding":
        """A trainer that ties its head sends only the embedding, from which a head of the engine's own is filled."""
        own = [path for path in self._heads if path not in self._tied_heads]
        if not self._source_ties or len(own) != 1 or any(self._pairs()) or not self._numbers:
            return HeadFromEmbedding()
        return HeadFromEmbedding(min(self._numbers, key=len), self._heads[own[0]])


class HeadFromEmbedding:
    """Also gives the tensor of this name to the head, as it passes to the model's loader."""

    def __init__(self, name: str | None = None, head: Any = None) -> None:
        self._name, self._head = name, head

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return weights if self._name is None else self._filling(weights)

    def _filling(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name == self._name:
                if not hasattr(weight := getattr(self._head, "weight", None), "weight_loader"):
                    raise MismatchError(
                        "the trainer ties its head to this tensor, and the engine has a quantised head of its own: "
                        "start the engine with tie_word_embeddings=true"
                    )
                weight.weight_loader(weight, tensor)  # type: ignore[union-attr]
            yield name, tensor


def _is_a(layer: Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(layer).__mro__)


def _addresses(layer: Module) -> set[int]:
    return {p.data_ptr() or id(p) for p in layer.parameters(recurse=False) if p.numel()}
