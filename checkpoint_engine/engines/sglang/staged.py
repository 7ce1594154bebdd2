"""Load and process one layer again as at start-up, beside the tensors that its kernels use."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.engines.sglang.built import BuiltLayer
from checkpoint_engine.engines.sglang.copy_back import copy_back
from checkpoint_engine.engines.tracing.dry_run import with_own_containers
from checkpoint_engine.engines.tracing.replay import with_data
from checkpoint_engine.errors import MismatchError, name_some


class StagedLayer:
    """A layer as it was built, with parameters of its own. The live layer changes only at the end of `process`."""

    def __init__(self, name: str, built: BuiltLayer, device: torch.device, filled: Mapping[str, Tensor]) -> None:
        self._name, self._built = name, built
        self._states: list[dict[str, Any]] = [with_own_containers(state) for state in built.states]
        for attribute, like in built.parameters.items():
            data = filled[attribute] if attribute in filled else self._unfilled(attribute, device)
            self._states[0]["_parameters"][attribute] = with_data(like, data)

    def _unfilled(self, attribute: str, device: torch.device) -> Tensor:
        """A parameter as it is in a new layer, or zeros. A bias that an update may leave out has its present values."""
        built, like = self._built, self._built.parameters[attribute]
        data = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        if data.is_meta:
            return data
        if attribute in built.unchanged_biases:
            return data.copy_(getattr(built.layer, attribute))
        if attribute in built.initial:
            return data.copy_(built.initial[attribute])
        torch.empty(0, dtype=torch.uint8, device=device).set_(data.untyped_storage()).zero_()
        return data

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within the block, the model has this in place of the live layer."""
        live = self._exchange(self._states)
        try:
            yield
        finally:
            self._states = self._exchange(live)

    def _exchange(self, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
        earlier = [vars(owner) for owner in self._built.owners]
        for owner, state in zip(self._built.owners, states, strict=True):
            object.__setattr__(owner, "__dict__", state)
        return earlier

    def process(self) -> None:
        built, state = self._built, self._states[0]
        state |= {name: value for name, value in built.settings.items() if state.get(name) is built.states[0].get(name)}
        layer: Any = built.layer
        with self.installed(), _default_dtype(built.default_dtype):
            layer.quant_method.process_weights_after_loading(layer)
            unlike = built.unlike_start()
            built.require_same_numbers(self._name)
        if unlike:
            raise MismatchError(
                f"from these weights the engine does not make {name_some(unlike)} of {self._name} as it did at its "
                "start, so its kernels could not use them: start it from files that are quantised like this checkpoint"
            )
        for owner, before, after in zip(built.owners, built.states, self._states, strict=True):
            copy_back(vars(owner), before, after)


@contextmanager
def all_installed(layers: Iterable[StagedLayer]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.installed())
        yield


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)
