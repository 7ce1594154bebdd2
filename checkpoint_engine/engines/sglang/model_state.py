"""Whether an SGLang model's weights are real, and so whether an update may leave some out."""

from itertools import chain
from typing import Any

from torch.nn import Module

from checkpoint_engine.engines.tracing.coverage import looks_dummy
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.errors import name_some

_DUMMY = "the engine was started with --load-format dummy"


class ModelState:
    def __init__(self, runner: Any) -> None:
        self._model: Module = runner.model
        self._may_have_dummies = runner.load_config.load_format == "dummy"  # Until its first update from here.
        self._lost = _DUMMY * self._may_have_dummies  # Why no parameter is real, if none is.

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
            names, reason = [name for name in suspects if name in live and looks_dummy(live[name])], _DUMMY
        return (
            f"{name_some([prefix + n for n in names])} would be left without real weights: {reason}" if names else None
        )
