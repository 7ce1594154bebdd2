"""An SGLang model, made fit for a dry run of its loader."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.engines.tracing.effects import replaced_on_this_thread
from checkpoint_engine.engines.tracing.recorder import NeedsValues
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding

_ABOUT_SHAPES = re.compile(r"shape|size|length|dimension|out of (range|bounds)", re.IGNORECASE)
_ABOUT_MEMORY = re.compile(r"meta|device|storage", re.IGNORECASE)


class LoadableModel:
    """What `dry_run` needs of a model.

    Attributes:
        unpaired: Tensors that the latest run kept for a partner that never came, and would drop.
    """

    stock_loaders = tuple(
        f"sglang.srt.{module}."
        for module in (
            *("layers.linear", "layers.parameter", "layers.vocab_parallel_embedding", "layers.utils"),
            *("layers.moe.fused_moe_triton.layer", "model_loader.weight_utils", "model_loader.utils"),
        )
    )

    def __init__(self, model: Module, head: HeadFromEmbedding) -> None:
        self.model, self._head = model, head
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
        try:
            with _pools_inline():
                self.model.load_weights(self._head(weights))  # type: ignore[operator]
        except Exception as error:
            if _would_recur(error):
                raise
            raise NeedsValues(repr(error)) from error
        self.unpaired = self._discard_halves()

    def _discard_halves(self) -> list[str]:
        discards = (getattr(layer, "discard_pending_weight_halves", list) for layer in self.model.modules())
        return [name for discard in discards for name in discard()]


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

    with replaced_on_this_thread(ThreadPoolExecutor, "submit", submit):
        yield
