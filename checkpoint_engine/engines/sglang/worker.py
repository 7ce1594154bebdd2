"""The loader in an SGLang worker. SGLang's hook passes only two functions, and the model is found from those."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.sglang.kept_weights import KeptWeights
from checkpoint_engine.engines.sglang.loader_trace import trace_loader
from checkpoint_engine.engines.tracing.coverage import cast_to_float16, looks_dummy, require_quantised
from checkpoint_engine.engines.tracing.dry_run import offered_of
from checkpoint_engine.engines.tracing.replay import Replay, Replayer, parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace, demands_of
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding, Vocabulary
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.transports.buckets import Bucket, Weights
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import NO_LOADER, Loader
from checkpoint_engine.update.worker.receiver import Receiver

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
        return NO_LOADER._replace(run=lambda bucket: run(bucket.weights()), post_hook=partial(_run_raising, post_hook))
    update = _Update(runner, post_hook)
    return Loader(update.choose, update.load, update.finish)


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


class _Traced(NamedTuple):
    """What a worker caches for one layout."""

    checked: CheckedTrace
    head: HeadFromEmbedding
    choice: Choice


class _State:
    """What a worker keeps of a model for as long as that lives."""

    def __init__(self, dummy: bool) -> None:
        self.traces: Recent[str, _Traced] = Recent()
        self.dummy = dummy  # Whether it started with dummy weights, and has had no update here since.
        self.kept = KeptWeights()


_states: WeakKeyDictionary[Module, _State] = WeakKeyDictionary()


class _Update:
    """One update of a worker's main model: slices by plain copies, and all other tensors by the model's own loader."""

    _replay: Replay  # This and the next two are set by `choose`.
    _missing: list[str]
    _head: HeadFromEmbedding

    def __init__(self, runner: Any, post_hook: Callable[[], object]) -> None:
        self._model, self._post_hook = runner.model, post_hook
        self._config = getattr(self._model, "config", None)
        self._generates = getattr(runner, "is_generation", True)
        self._experts_move = runner.eplb_manager is not None or runner.enable_elastic_ep
        self._state = _states.setdefault(self._model, _State(runner.load_config.load_format == "dummy"))

    def choose(self, catalogue: Catalogue, selected: Ints | None) -> Choice:
        """Raises, with nothing written, unless the checkpoint fits."""
        layers = dict(self._model.named_modules())
        key = wire.digest(catalogue.key, parameter_forms(layers), "all" if selected is None else selected.tobytes())
        checked, self._head, choice = self._state.traces.get(key, lambda: self._trace(layers, catalogue, selected))
        if self._state.dummy and choice.needs.takes_any:
            self._require_real([*checked.missing, *checked.unfilled_buffers])
        if checked.is_checked or selected is not None:
            self._state.kept.require_unchanged(self._model, checked.missing if checked.is_checked else None)
        self._missing = checked.missing
        no_staging = Replayer(torch.device("meta"))  # SGLang loads in place, and processes in its post-hook.
        self._replay = Replay(checked.trace, no_staging, layers, None)
        return choice

    def _trace(self, layers: Mapping[str, Module], catalogue: Catalogue, selected: Ints | None) -> _Traced:
        model, offered, vocabulary = self._model, offered_of(catalogue, selected), Vocabulary(layers, catalogue)
        head = vocabulary.head_to_fill()
        if _is_plain(model):
            checked, recording = trace_loader(model, offered, head, may_slice=not self._experts_move)
        else:
            # SGLang would cast wide floats into a quantised checkpoint's parameters, and keep the old scales.
            if getattr(self._config, "quantization_config", None):
                require_quantised(dict(model.named_parameters()), offered)
            checked, recording = CheckedTrace(Trace.all_whole(offered), [], is_checked=False), None
        want, in_fragments = demands_of(catalogue, [checked.trace])
        needs = Needs(
            is_engine=True,
            takes_any=len(want.tensor) > 0,
            missing=tuple(checked.missing) if selected is None else (),
            fills_all=checked.fills_all(selected is not None),
            tied=vocabulary.tied(recording, self._config) if self._generates else (),
            float16=mask_of(cast_to_float16(model, recording, offered)),
            differences=catalogue.config.differences(self._config),
        )
        return _Traced(checked, head, Choice(want, needs, in_fragments))

    def _require_real(self, unfilled: list[str]) -> None:
        """The tensors' values decide, since one of SGLang's other routes may have loaded them."""
        model = self._model
        live = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
        if unreal := [name for name in unfilled if name in live and looks_dummy(live[name])]:
            raise MismatchError(
                f"{name_some(unreal)} would be left without real weights: the engine was started with "
                "--load-format dummy. Send all tensors. If no checkpoint has these, start the engine from files"
            )

    def load(self, bucket: Bucket) -> None:
        self._state.kept.forget()
        self._replay.load(bucket)
        if ready := self._replay.for_loader(bucket):
            self._model.load_weights(self._head(ready))

    def finish(self) -> None:
        self._replay.require_finished()
        _run_raising(self._post_hook)
        self._state.dummy = False
        self._state.kept.remember(dict(self._model.named_parameters()), self._missing)


def _run_raising(post_hook: Callable[[], object]) -> None:
    """SGLang's post-hook logs its errors and returns, which would leave a model that is half processed serving."""
    logger, errors = logging.getLogger(post_hook.__module__), list[BaseException]()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (error := sys.exc_info()[1]) not in (None, handled):
            errors.append(error)
        return True

    level, handled = logger.level, sys.exc_info()[1]
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(note)
    try:
        post_hook()
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
    if errors:
        raise errors[0]
