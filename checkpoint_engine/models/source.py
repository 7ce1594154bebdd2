"""What `publish` was given as its source: files, tensors, or a module to be read in one of three ways."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.layout.adapters import Marked
from checkpoint_engine.layout.config import ModelConfig
from checkpoint_engine.models.adapter import AdapterAlone
from checkpoint_engine.models.marking import MarkedPairs
from checkpoint_engine.models.megatron.chunks import is_bridge, refuse_bare_chunks
from checkpoint_engine.models.megatron.model import MegatronModel
from checkpoint_engine.models.tensors import MergedModel, ModelTensors
from checkpoint_engine.models.unwrapping import is_zero_placeholder
from checkpoint_engine.sources.memory.tensors import NamedTensors
from checkpoint_engine.store.checkpoint import Files, as_paths

Source = Module | NamedTensors | Files


class Opened(NamedTuple):
    """A source that has passed the checks which one rank can make alone."""

    paths: Sequence[Path] = ()
    tensors: Callable[[], NamedTensors] = dict  # It may make collective calls in the trainer's process groups.
    is_iterator: bool = False
    stored_names: Callable[[Iterable[str]], dict[str, list[str]]] = lambda names: {}  # See `MergedModel.stored_names`.
    gathers_among: int = 0  # How many ranks must call `tensors` together, if it makes collective calls.
    read_early: Mapping[str, Tensor] = {}  # What `tensors` may take copies or shards of.
    buffers: frozenset[str] = frozenset()  # The last parts of the names that only a module's buffers have.


def open_source(source: Any, for_engines: bool, renamed: bool, adapter: str | None, ranks: int) -> Opened:
    """A module keeps its own names, unless it goes to engines with no `rename=`."""
    opened = _open(source, for_engines, renamed, adapter, ranks)
    model = source.model if isinstance(source, ModelTensors) else source
    return opened._replace(buffers=_buffers_of(model)) if isinstance(model, Module) else opened


def _buffers_of(model: Module) -> frozenset[str]:
    modules = list(model.modules())
    buffers = frozenset[str]().union(*map(attrgetter("_buffers"), modules))
    return buffers.difference(*map(attrgetter("_parameters"), modules))


def _open(source: Any, for_engines: bool, renamed: bool, adapter: str | None, ranks: int) -> Opened:
    model, exclude, convert = source, None, None
    if isinstance(source, ModelTensors) and not source.begun:
        model, exclude, convert = source.model, source.exclude, source.convert
    if adapter is not None and source is not None:
        if not isinstance(adapter, str) or not adapter:
            raise UsageError(f"adapter must be the name under which engines are to serve it, not {adapter!r}")
        if not isinstance(model, Module) or renamed or convert is not None or not for_engines:
            raise UsageError("adapter= takes a PEFT model and engines as the target, and neither rename= nor convert=")
        alone = AdapterAlone(model, exclude or [], adapter)
        return Opened(tensors=alone.tensors, read_early=dict(model.named_parameters()))
    if is_bridge(convert):
        chunks = MegatronModel(model, convert, exclude or [])
        return _opened(chunks, chunks.read_early)
    if not isinstance(model, Module):
        return _not_a_module(source)
    if exclude is None and (renamed or not for_engines):
        return Opened(tensors=partial(_own_tensors, model))
    merged = MergedModel(model, exclude or [], convert, keep_unknown_ties=exclude is None, ranks=ranks)
    return _opened(merged, dict(model.named_parameters()))


def files_and_tensors(files: Any, tensors: Any) -> tuple[Files, Any]:
    """The two sources of `register_checkpoint`. Tensors may stand in the place of the files, as in `publish`."""
    if tensors is None and isinstance(files, Module | Mapping | ModelTensors):
        return None, files
    return files, tensors


def for_registering(tensors: Any, renamed: bool, ranks: int) -> tuple[NamedTensors, frozenset[str]]:
    """The tensors, and `Opened.buffers`. A module and Megatron's chunks are read as `publish` reads them."""
    refuse_bare_chunks(tensors)
    are_chunks = isinstance(tensors, ModelTensors) and not tensors.begun and is_bridge(tensors.convert)
    if are_chunks or isinstance(tensors, Module):
        opened = open_source(tensors, for_engines=True, renamed=renamed, adapter=None, ranks=ranks)
        return opened.tensors(), opened.buffers
    if not isinstance(tensors, Iterable | None):
        raise UsageError(f"named_tensors is a module, a dict or (name, tensor) pairs, not a {type(tensors).__name__}")
    return {} if tensors is None else tensors, frozenset()


def _opened(merged: MergedModel | MegatronModel, read_early: Mapping[str, Tensor]) -> Opened:
    return Opened(
        tensors=lambda: MarkedPairs(list(merged.pairs()), merged.mark(), merged.config),
        stored_names=merged.stored_names,
        gathers_among=merged.gathers_among,
        read_early=read_early,
    )


class _StateDict(dict[str, Any], Marked):
    pass


def _own_tensors(model: Module) -> NamedTensors:
    state = _StateDict(model.state_dict())
    state.config = ModelConfig.of(getattr(model, "config", None))
    if any(not value.numel() for value in state.values() if type(value) is Tensor):
        for name, parameter in model.named_parameters():
            if is_zero_placeholder(parameter):
                raise SourceError(f"ZeRO-3 has emptied {name!r}: pass model_tensors(model), which reads its partition")
    return state


def _not_a_module(source: Any) -> Opened:
    if source is None or isinstance(source, str | os.PathLike):
        return Opened(as_paths(source))
    refuse_bare_chunks(source)
    if not isinstance(source, Iterable):
        raise UsageError(f"a source is a module, tensors, files or a folder, not a {type(source).__name__}")
    if isinstance(source, list | tuple | set) and all(isinstance(item, str | os.PathLike) for item in source):
        return Opened(as_paths(source))
    return Opened(tensors=lambda: source, is_iterator=not isinstance(source, Mapping | list | tuple))
