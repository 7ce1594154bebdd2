"""Whether an SGLang model's weights are real, and so whether an update may leave some out."""

from itertools import chain
from typing import Any
from weakref import WeakSet

from torch.nn import Module

from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.tracing.coverage import looks_dummy
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.errors import name_some

left_empty: WeakSet[Module] = WeakSet()
"""The models that this package's load format has built on dummy weights."""


class ModelState:
    def __init__(self, runner: Any) -> None:
        self._model: Module = runner.model
        is_ours = self._model in left_empty
        self._may_have_dummies = is_ours or runner.load_config.load_format == "dummy"  # Until its first update.
        self._why_dummies = f"the engine was started with --load-format {PLUGIN if is_ours else 'dummy'}"
        self._lost = self._why_dummies * self._may_have_dummies  # Why no parameter is real, if none is.

    @property
    def is_empty(self) -> bool:
        """Whether this package's load format has built the model, and it has no weights now."""
        return self._model in left_empty and bool(self._lost)

    def lose(self, reason: str) -> None:
        self._lost = reason

    def note_reload(self) -> None:
        """SGLang has loaded some weights by its own means. Only their values tell which dummies are left."""
        self._lost = ""

    def note_update(self) -> None:
        """An update that `unreal` found no fault with has been loaded."""
        self._lost, self._may_have_dummies = "", False

    def unreal(self, left_out: CheckedTrace | None, prefix: str = "") -> str | None:
        """An error's phrase for what an update leaves without real weights. None as `left_out` stands for all."""
        if not (self._lost or self._may_have_dummies):
            return None
        model = self._model
        live = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
        names = list(dict(model.named_parameters())) if left_out is None else left_out.missing
        reason = self._lost
        if not (reason and names):
            suspects = [*names, *(left_out.unfilled_buffers if left_out else ())] if self._may_have_dummies else []
            names, reason = [n for n in suspects if n in live and looks_dummy(live[n])], self._why_dummies
        return (
            f"{name_some([prefix + n for n in names])} would be left without real weights: {reason}" if names else None
        )
