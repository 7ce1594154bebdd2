"""Trace and reload one of an SGLang worker's models."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.sglang.built import is_plain, is_quantised
from checkpoint_engine.engines.sglang.loadable import LoadableModel
from checkpoint_engine.engines.sglang.loader_calls import LoaderCalls, StagedTrace
from checkpoint_engine.engines.sglang.loader_trace import require_all_heads, stored_parameters, trace_loader
from checkpoint_engine.engines.sglang.staged import StagedLayer
from checkpoint_engine.engines.tracing.coverage import require_quantised
from checkpoint_engine.engines.tracing.dry_run import Offered, Recording, Untraceable
from checkpoint_engine.engines.tracing.fp8 import fp8_tensors
from checkpoint_engine.engines.tracing.replay import COPIES_OF_A_LAYER, Replay, Replayer, parameter_forms
from checkpoint_engine.engines.tracing.trace import CheckedTrace, Trace
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.transports.buckets import Bucket


class Reloader(LoadableModel):
    """One update's use of one model, and a `ServedModel`.

    A layer that SGLang uses as a checkpoint fills it is loaded in place. Any other is staged: it is loaded in the form
    in which it was built, processed as at start-up, and copied into the memory that the kernels use.

    A draft model comes with the layers whose memory it has `shared` with the main one, which loads them.
    """

    # These are set by `begin`.
    _trace: StagedTrace
    _replay: Replay
    _calls: LoaderCalls

    def __init__(self, runner: Any, shared: Set[Module] | None) -> None:
        super().__init__(runner.model, shared or frozenset())
        self._runner, self._updater, self._has_begun = runner, runner.weight_updater, False
        self._device = torch.empty(0, device=runner.device).device
        self._held_bytes = 0

    @property
    def forms(self) -> str:
        return parameter_forms(self.layers)

    @property
    def holds_layers(self) -> bool:
        return bool(self.staged)

    @property
    def reserve_bytes(self) -> int:
        return COPIES_OF_A_LAYER * max((built.nbytes for built in self.staged.values()), default=0) + self._held_bytes

    def survey(self, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
        layers = [built.layer for built in self.staged.values() if is_quantised(built.layer)]
        if not (offered and layers) or self._why_untraceable():
            return ()
        # SGLang marks the scales that it has rounded to powers of two, as DeepGEMM needs them on Blackwell.
        requantises = any(getattr(p, "format_ue8m0", False) for layer in layers for p in layer.parameters(False))
        with self._updater.weight_scope(), self.as_built():
            return fp8_tensors(self, offered, self._runner.model_config, self._block_of, requantises)

    def _block_of(self, name: str) -> Sequence[int] | None:
        """A layer's FP8 block size, by its config if it has one: experts may keep finer blocks than the checkpoint."""
        owners = self.staged[name].owners[1:] if name in self.staged else []
        holders = (holder for owner in owners for holder in (getattr(owner, "quant_config", None), owner))
        return next(filter(None, (getattr(holder, "weight_block_size", None) for holder in holders)), None)

    def trace(self, offered: Sequence[Offered]) -> tuple[CheckedTrace, Recording | None]:
        if not offered:
            return CheckedTrace(StagedTrace.all_whole(offered), list(map(str, stored_parameters(self)))), None
        if any(vars(layer).get("w_kc_qrep") is not None for layer in self.layers.values()):
            raise MismatchError(
                "the engine keeps copies of other workers' attention weights, which it gathers only at its start: "
                "start it without --dcp-replicate-q-proj"
            )
        experts_move = self._runner.eplb_manager is not None
        try:
            if reason := self._why_untraceable():
                raise Untraceable(reason)
            with self._updater.weight_scope():
                found, recording = trace_loader(self, offered, may_slice=not experts_move)
        except Untraceable as error:
            return self._untraced(offered, error), None
        require_all_heads(self, recording, self._runner.model_config.hf_text_config)
        assert isinstance(found.trace, StagedTrace)
        self._held_bytes = found.trace.held_bytes(self)
        return found, recording

    def _why_untraceable(self) -> str | None:
        if not Settings.read().sglang_trace:
            return "the server was started with PS_SGLANG_TRACE=0"
        if self._never_seen() or not all(map(is_plain, self.model.parameters())):
            return "some of its parameters are not plain tensors"
        return None

    def _never_seen(self) -> list[str]:
        """The quantised layers of which there is no record as they were built."""
        quantised = (name for name, layer in self.layers.items() if is_quantised(layer))
        return [name for name in quantised if name not in self.staged and name not in self.shared]

    def _untraced(self, offered: Sequence[Offered], error: Untraceable) -> CheckedTrace:
        """Without a trace nothing can be staged, since it is not known when a layer is complete."""
        if names := self._never_seen() + [name for name, built in self.staged.items() if built.is_repacked]:
            raise MismatchError(
                f"the engine has repacked {name_some(names)}, which only a trace of its loader could load again, and "
                f"there is none ({error}): serve the model without that setting or quantisation, or restart the engine"
            ) from error
        # SGLang would cast wide floats into a quantised checkpoint's parameters, and keep the old scales.
        own = ((path, *pair) for path, layer in self.layers.items() for pair in layer._parameters.items())
        require_quantised({f"{path}.{name}": parameter for path, name, parameter in own}, offered)
        found = CheckedTrace.untraced(offered, error)
        trace = StagedTrace(**vars(found.trace), reassigned=self.layers.keys() - self.shared, is_known=False)
        return found._replace(trace=trace)

    def begin(self, trace: Trace) -> None:
        """Nothing changes before the first `load`."""
        assert isinstance(trace, StagedTrace)
        self._trace, self._calls = trace, LoaderCalls(self, trace, self._device)
        replayer = Replayer(self._device, always_staged=self.staged)
        self._replay = Replay(trace, replayer, self.layers, self._process, self.staged.keys())

    def _process(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        filled = {attribute: tensors[attribute] for attribute in self._trace.replayed[name].written}
        StagedLayer(name, self.staged[name], self._device, filled).process()

    def load(self, bucket: Bucket) -> None:
        if not self._replay.takes_any(bucket):
            return
        if not self._has_begun:
            self._has_begun = True
            self.discard_halves()  # One that an earlier load has left must not be fused with a tensor of this one.
            if not self._trace.is_known:
                self._updater.begin_weight_update()
        with self._updater.weight_scope():
            self._replay.load(bucket)
            self._calls.load(self._replay.for_loader(bucket))

    def finish(self) -> None:
        self._replay.require_finished()
        if not self._has_begun:
            return
        with self._updater.weight_scope():
            self._calls.finish()
        if not self._trace.is_known:
            if error := self._updater.end_weight_update(run_post_load=False):
                raise MismatchError(error)
            for name, built in self.staged.items():
                built.require_same_numbers(name)
        vars(self.model).pop("_weights_invalid_error", None)  # SGLang refuses to serve after a failed load of its own.

    def abandon(self) -> None:
        """Let go of the staging memory. The live layers are all in the form that their kernels need."""
        for name in ("_replay", "_calls"):
            vars(self).pop(name, None)
