"""Whether the parameters that an update leaves out still hold the weights that they had.

SGLang does not tell when it has released their memory, or has loaded others, so a few of their values are remembered.
"""

from collections.abc import Collection

from torch import Tensor
from torch.nn import Module

from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.errors import MismatchError, name_some

_SAMPLED = 8


class KeptWeights:
    def __init__(self) -> None:
        self._samples: dict[str, bytes] = {}

    def remember(self, parameters: dict[str, Tensor], left_out: Collection[str]) -> None:
        """Sample some parameters, and some of those that the next update will probably leave out too."""
        # Stacks of experts are not sampled, since load balancing moves them.
        names = [name for name, parameter in parameters.items() if 0 < parameter.ndim < 3]
        chosen = {*_spread(names), *_spread(sorted(set(names).intersection(left_out)))}
        self._samples = {name: _sample(parameters[name]) for name in chosen}

    def forget(self) -> None:
        self._samples = {}

    def require_unchanged(self, model: Module, left_out: Collection[str] | None) -> None:
        """`left_out` is None if it is not known which are."""
        names = self._samples.keys() if left_out is None else self._samples.keys() & left_out
        if changed := [name for name in sorted(names) if _sample(model.get_parameter(name)) != self._samples[name]]:
            raise MismatchError(
                f"the update leaves out {name_some(changed)}, which the engine has discarded or replaced since the "
                "last update. Send all tensors. If it releases its memory, start it with --enable-weights-cpu-backup"
            )


def _spread(names: list[str]) -> list[str]:
    return names[:: len(names) // _SAMPLED + 1]


def _sample(parameter: Tensor) -> bytes:
    return dense_bytes(parameter.data[(slice(16),) * parameter.ndim]).cpu().numpy().tobytes()
