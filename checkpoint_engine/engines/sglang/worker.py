"""The loader in an SGLang worker. SGLang's hook passes only two functions, and the model is found from those."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.sglang.loader_trace import trace_loader
from checkpoint_engine.engines.tracing.coverage import require_quantised
from checkpoint_engine.engines.tracing.dry_run import offered_of
from checkpoint_engine.engines.tracing.replay import Replay, Replayer, parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, demands_of
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.buckets import Bucket, Weights
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver

_DUMMY_BOUND = 1.01e-3  # SGLang draws dummy weights from within this.
_RUNNER_ATTRIBUTES = ("model", "load_config", "is_draft_worker", "eplb_manager", "enable_elastic_ep")


@cache
def _receiver(pid: int) -> Receiver:
    return Receiver()


def receiver_for(post_hook: Callable[[], object] | None) -> Receiver | None:
    """None unless SGLang is the caller. Each of its workers is a process, with one record for its model and draft."""
    return _receiver(os.getpid()) if _is_sglangs(post_hook) else None


def _is_sglangs(post_hook: Callable[[], object] | None) -> TypeGuard[Callable[[], object]]:
    return inspect.isfunction(post_hook) and str(post_hook.__module__).startswith("sglang.")


def traced_loader(run: Callable[[Weights], object], post_hook: Callable[[], object] | None) -> Loader | None:
    """A loader that checks the checkpoint and takes slices, as far as its model allows, if SGLang is the caller."""
    runner = _runner_behind(post_hook)
    if runner is None or post_hook is None or run != runner.model.load_weights:
        return None
    if not Settings.read().sglang_trace or runner.is_draft_worker:
        return None
    if not _is_plain(runner.model):
        return Loader(partial(_choose_untraced, runner), lambda bucket: run(bucket.weights()), post_hook)
    update = _Update(runner, post_hook)
    return Loader(update.choose, update.load, update.finish)


def _choose_untraced(runner: Any, catalogue: Catalogue, selected: Ints | None) -> Choice:
    """SGLang would cast wide floats into a quantised checkpoint's parameters, and keep the old scales."""
    if getattr(getattr(runner.model, "config", None), "quantization_config", None):
        require_quantised(dict(runner.model.named_parameters()), offered_of(catalogue, selected))
    return Choice()


def _runner_behind(post_hook: Callable[[], object] | None) -> Any:
    """SGLang's post-hook is a closure over an object that has the model runner. None for any other function."""
    if _is_sglangs(post_hook):
        with suppress(KeyError, AttributeError):
            runner = inspect.getclosurevars(post_hook).nonlocals["self"].model_runner
            if all(hasattr(runner, name) for name in _RUNNER_ATTRIBUTES):
                return runner
    return None


def _is_plain(model: Module) -> bool:
    """Quantising loaders keep state outside the model, and launch kernels that a dry run could not hold back."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    return all(method is None or type(method).__name__.startswith("Unquantized") for method in methods) and all(
        type(parameter.data) is Tensor and not parameter.is_meta for parameter in model.parameters()
    )


class _State:
    """What a worker keeps of a model for as long as that lives."""

    def __init__(self, dummy: bool) -> None:
        self.traces: Recent[str, tuple[CheckedTrace, Want, bytes]] = Recent()
        self.dummy = dummy  # Whether it started with dummy weights, and has had no update here since.


_states: WeakKeyDictionary[Module, _State] = WeakKeyDictionary()


class _Update:
    """One update of a worker's main model: slices by plain copies, and all other tensors by the model's own loader."""

    _replay: Replay  # Set by `choose`.

    def __init__(self, runner: Any, post_hook: Callable[[], object]) -> None:
        self._model, self._post_hook = runner.model, post_hook
        self._experts_move = runner.eplb_manager is not None or runner.enable_elastic_ep
        self._state = _states.setdefault(self._model, _State(runner.load_config.load_format == "dummy"))

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, with nothing written, unless the checkpoint fits."""
        layers = dict(self._model.named_modules())
        key = wire.digest(catalogue.key, parameter_forms(layers), "all" if selected is None else selected.tobytes())
        checked, want, in_fragments = self._state.traces.get(key, lambda: self._trace(catalogue, selected))
        if self._state.dummy and len(want.tensor):
            self._require_real(checked.missing)
        no_staging = Replayer(torch.device("meta"))  # SGLang loads in place, and processes in its post-hook.
        self._replay = Replay(checked.trace, no_staging, layers, None)
        needs = Needs(
            is_engine=True,
            takes_any=len(want.tensor) > 0,
            missing=tuple(checked.missing) if selected is None else (),
            fills_all=checked.fills_all(selected is not None),
        )
        return Choice(want, needs, in_fragments)

    def _trace(self, catalogue: Catalogue, selected: Ints | None) -> tuple[CheckedTrace, Want, bytes]:
        found = trace_loader(self._model, offered_of(catalogue, selected), may_slice=not self._experts_move)
        return found, *demands_of(catalogue, [found.trace])

    def _require_real(self, missing: list[str]) -> None:
        """The parameters' values decide, since one of SGLang's other routes may have loaded them."""
        live = dict(self._model.named_parameters(remove_duplicate=False))
        if unreal := [name for name in missing if name in live and _looks_dummy(live[name].data)]:
            raise MismatchError(
                f"{name_some(unreal)} would be left without real weights: the engine was started with "
                "--load-format dummy. Send all tensors, or start it with PS_SGLANG_TRACE=0 if it never uses these"
            )

    def load(self, bucket: Bucket) -> None:
        self._replay.load(bucket)
        if ready := self._replay.for_loader(bucket):
            self._model.load_weights(ready)

    def finish(self) -> None:
        self._replay.require_finished()
        self._post_hook()
        self._state.dummy = False


def _looks_dummy(weight: Tensor) -> bool:
    return weight.is_floating_point() and 0 < max(abs(float(end)) for end in weight.aminmax()) <= _DUMMY_BOUND
