"""Whether an SGLang model's weights are real, and so whether an update may leave some out."""

from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.nn import Module, Parameter

from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.tracing.coverage import looks_dummy
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.errors import name_some

_MOST_OPTIONAL = 4096  # Elements. A larger parameter is in every checkpoint.
# Some layers copy a weight into these attributes in their first forward pass, and SGLang's own updates overlook that.
_COPIED_ONCE = ("_mix_up_weight_padded", "_split2_hi")

Copies = Sequence[tuple[Parameter, Tensor]]

left_empty: WeakSet[Module] = WeakSet()
"""The models that this package's load format has built on dummy weights."""


class ModelState:
    def __init__(self, runner: Any) -> None:
        self._model: Module = runner.model
        is_ours = self._model in left_empty
        self._may_have_dummies = is_ours or runner.load_config.load_format == "dummy"  # Until its first update.
        self._why_dummies = f"the engine was started with --load-format {PLUGIN if is_ours else 'dummy'}"
        self._lost = self._why_dummies * self._may_have_dummies  # Why no parameter is real, if none is.
        self._optional: Copies = ()

    @property
    def is_empty(self) -> bool:
        """Whether this package's load format has built the model, and it has no weights now."""
        return self._model in left_empty and bool(self._lost)

    @property
    def refusal(self) -> str:
        """Why the model would go on using old weights after an update, or nothing."""
        held = ((path, vars(layer)) for path, layer in self._model.named_modules())
        stale = [path for path, state in held if any(state.get(name) is not None for name in _COPIED_ONCE)]
        if not stale:
            return ""
        return f"it keeps copies of the weights of {name_some(stale)} that it never renews: restart it from new files"

    def copy_optional(self) -> Copies:
        """Copies of the small parameters that a checkpoint may lack, such as the KV cache's scales."""
        named = self._model.named_parameters()
        optional = (p for name, p in named if not name.endswith(("weight", "bias")) and p.numel() <= _MOST_OPTIONAL)
        return [(parameter, parameter.data.clone()) for parameter in optional]

    def lose(self, reason: str, optional: Copies = ()) -> None:
        """No parameter is real any longer. Copies from an earlier loss are kept, since later ones hold garbage."""
        self._lost, self._optional = reason, self._optional or optional

    def restore_optional(self) -> None:
        """Call this before an update writes."""
        for parameter, values in self._optional:
            parameter.data.copy_(values)
        self._optional = ()

    def note_reload(self) -> None:
        """SGLang has loaded some weights by its own means. Only their values tell which dummies are left."""
        self._lost, self._optional = "", ()

    def note_update(self) -> None:
        """An update that `unreal` found no fault with has been loaded."""
        self._lost, self._may_have_dummies = "", False

    def unreal(self, left_out: CheckedTrace | None, prefix: str = "") -> str | None:
        """Says which parameters an update would leave without real weights, if any.

        `left_out` is the update's trace, or None if the update may leave out every parameter.
        """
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
