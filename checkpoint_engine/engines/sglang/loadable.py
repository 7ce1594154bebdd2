"""An SGLang model, made fit for a dry run of its loader."""

import re
import threading
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.recorder import NeedsValues

_ABOUT_SHAPES = re.compile(r"shape|size|length|dimension|out of (range|bounds)", re.IGNORECASE)
_ABOUT_MEMORY = re.compile(r"meta|device|storage", re.IGNORECASE)


class LoadableModel:
    """What `dry_run` needs of a model. It also notes what the latest run did besides writing tensors.

    Attributes:
        effects: The changes to layers' and parameters' attributes.
        unpaired: Tensors that the loader kept for a partner that never came, and would drop.
    """

    def __init__(self, model: Module) -> None:
        self.model = model
        self.effects: set[Hashable] = set()
        self.unpaired: list[str] = []
        # The stand-ins for the coming run, by the live parameter's id, so that tied parameters stay tied.
        self._made: dict[int, Tensor] = {}

    def stand_ins(self, layer: Module) -> dict[str, Tensor]:
        own = {name: live for name, live in layer._parameters.items() if live is not None}
        for live in own.values():
            if id(live) not in self._made:
                data = torch.empty_strided(live.shape, live.stride(), dtype=live.dtype, device="meta")
                made = self._made[id(live)] = Tensor._make_subclass(type(live), data)
                vars(made).update(vars(live))
        return {name: self._made[id(live)] for name, live in own.items()}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._made = {}
        # The loader then starts a new store of pending halves, and leaves the live model's alone.
        self._discard_halves()
        before = self._attributes()
        try:
            with _pools_inline(), _assignments() as assigned:
                self.model.load_weights(weights)  # type: ignore[operator]
        except Exception as error:
            if _would_recur(error):
                raise
            raise NeedsValues(repr(error)) from error
        self.effects = assigned | (self._attributes() - before)
        self.unpaired = self._discard_halves()

    def _discard_halves(self) -> list[str]:
        discards = (getattr(layer, "discard_pending_weight_halves", list) for layer in self.model.modules())
        return [name for discard in discards for name in discard()]

    def _attributes(self) -> set[Hashable]:
        """All that a loader can change without an assignment to a layer."""
        found: set[Hashable] = set()
        for layer in self.model.modules():
            found.update((layer, name, len(v)) for name, v in vars(layer).items() if isinstance(v, dict | list | set))
        for name, parameter in self.model.named_parameters():
            found.add((name, parameter.shape, parameter.stride()))
            found.update((name, attribute, id(value)) for attribute, value in vars(parameter).items())
        return found


def _would_recur(error: Exception) -> bool:
    """Whether an error is plainly about a name or a shape. Any other may come from the dry run's lack of memory."""
    if isinstance(error, KeyError):
        return True
    text = f"{error} {traceback.extract_tb(error.__traceback__)[-1].line}"  # A bare assert has only its line.
    plain = type(error) in (AssertionError, IndexError, RuntimeError, ValueError)
    return plain and bool(_ABOUT_SHAPES.search(text)) and not _ABOUT_MEMORY.search(text)


@contextmanager
def _pools_inline() -> Iterator[None]:
    """Run thread pools' work on this thread. A dry run could neither see nor stop a loader's writes on another."""

    def submit(pool: ThreadPoolExecutor, work: Callable[..., object], /, *args: Any, **kwargs: Any) -> "Future[object]":
        done: Future[object] = Future()
        done.set_result(work(*args, **kwargs))
        return done

    with _replaced_on_this_thread(ThreadPoolExecutor, "submit", submit):
        yield


@contextmanager
def _assignments() -> Iterator[set[Hashable]]:
    """Collect each layer and attribute that is assigned to.

    An unchanged value counts: it may be a cache being reset.
    """
    assigned: set[Hashable] = set()
    assign = Module.__setattr__

    def noting(layer: Module, name: str, value: Any) -> None:
        assigned.add((layer, name))
        assign(layer, name, value)

    with _replaced_on_this_thread(Module, "__setattr__", noting):
        yield assigned


@contextmanager
def _replaced_on_this_thread(owner: type, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    original, thread = getattr(owner, name), threading.get_ident()

    def method(*args: Any, **kwargs: Any) -> object:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
