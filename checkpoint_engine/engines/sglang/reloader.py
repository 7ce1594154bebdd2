"""Trace and reload one of an SGLang worker's models."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.sglang.loader_trace import trace_loader
from checkpoint_engine.engines.tracing.coverage import require_quantised
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording
from checkpoint_engine.engines.tracing.replay import Replay, Replayer, parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace
from checkpoint_engine.engines.tracing.vocabulary import HeadFromEmbedding
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.transports.buckets import Bucket


class Reloader:
    """One update's use of one model, and a `ServedModel`.

    A draft model comes with the layers whose memory it has `shared` with the main one, which loads them.
    """

    holds_layers, reserve_bytes = False, 0
    _replay: Replay  # Set by `begin`.

    def __init__(self, runner: Any, shared: Set[Module] | None) -> None:
        self.model: Module = runner.model
        self.layers = dict(self.model.named_modules())
        self.head = HeadFromEmbedding()
        self._runner, self._shared, self._has_begun = runner, shared, False

    @property
    def forms(self) -> str:
        return parameter_forms(self.layers)

    def survey(self, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
        return ()

    def trace(self, offered: Sequence[Offered]) -> tuple[CheckedTrace, Recording | None]:
        runner = self._runner
        if not offered:
            own = (path for path, layer in self.layers.items() if layer not in (self._shared or ()))
            missing = [
                f"{path}.{name}" for path in own for name, _ in self.layers[path].named_parameters(recurse=False)
            ]
            return CheckedTrace(Trace.all_whole(offered), missing), None
        if Settings.read().sglang_trace and _is_plain(self.model):
            experts_move = runner.eplb_manager is not None or runner.enable_elastic_ep
            with runner.weight_updater.weight_scope():
                return trace_loader(self.model, offered, self.head, may_slice=not experts_move)
        # SGLang would cast wide floats into a quantised checkpoint's parameters, and keep the old scales.
        if getattr(runner.model_config.hf_config, "quantization_config", None):
            require_quantised(dict(self.model.named_parameters()), offered)
        return CheckedTrace(Trace.all_whole(offered), [], is_checked=False), None

    def begin(self, trace: Trace) -> None:
        """Nothing changes before the first `load`."""
        self._replay = Replay(trace, Replayer(torch.device("meta")), self.layers, None)

    def load(self, bucket: Bucket) -> None:
        if not self._replay.takes_any(bucket):
            return
        if not self._has_begun:
            self._has_begun = True
            self._runner.weight_updater.begin_weight_update()
        self._replay.load(bucket)
        if ready := self._replay.for_loader(bucket):
            with self._runner.weight_updater.weight_scope():
                self.model.load_weights(self.head(ready))  # type: ignore[operator]

    def finish(self) -> None:
        self._replay.require_finished()
        if self._has_begun and (error := self._runner.weight_updater.end_weight_update(run_post_load=True)):
            raise MismatchError(error)

    def abandon(self) -> None:
        pass


def _is_plain(model: Module) -> bool:
    """Quantising loaders keep state outside the model, and launch kernels that a dry run could not hold back."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    return all(method is None or type(method).__name__.startswith("Unquantized") for method in methods) and all(
        type(parameter.data) is Tensor and not parameter.is_meta for parameter in model.parameters()
    )
