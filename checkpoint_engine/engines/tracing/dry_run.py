"""Run a model's loader on a whole checkpoint with no memory behind either, and leave the model as it was."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.engines.tracing.effects import DeviceQuestions, changes_to
from checkpoint_engine.engines.tracing.recorder import NeedsValues, ParameterName, Recorder
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.names import wrapper_in

_MOST_REFUSALS = 5
_OF_VOCABULARY = re.compile(r"(embed|tok_emb|wte|shared|head|output)[^.]*\.weight$")


class Offered(NamedTuple):
    """A checkpoint's tensor, under the name that the loader knows it by."""

    number: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def offered_of(catalogue: Catalogue, selected: Ints | None) -> list[Offered]:
    """All of a checkpoint's tensors, or those that `only=` has selected."""
    numbers, codes = range(len(catalogue)) if selected is None else selected.tolist(), catalogue.dtype.tolist()
    if unknown := {codes[number] for number in numbers} - dtypes.TORCH.keys():
        raise MismatchError(f"this worker's release of torch lacks the dtype {dtypes.NAMES[min(unknown)]}")
    return [Offered(n, catalogue.names[n], catalogue.shapes[n], dtypes.TORCH[codes[n]]) for n in numbers]


class Loadable(Protocol):
    """What a dry run needs of an engine's model."""

    stock_loaders: tuple[str, ...]
    """The modules, each with a dot at its end, whose loaders are known to make the same copies on every device."""

    @property
    def model(self) -> Module: ...

    def stand_ins(self, layer: Module) -> Mapping[str, Tensor | None]:
        """New tensors on the meta device for a layer's own, as its loaders expect them. None hides one."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[str] | None:
        """Returns the names of the parameters that the loader counts as loaded, if it tells."""


class Recording(NamedTuple):
    recorder: Recorder
    targets: dict[ParameterName, Tensor]
    opaque: set[int]  # The tensors that only the loader itself can load.
    claimed: set[str]  # The parameters that the loader says it has loaded.
    replaced: set[ParameterName]  # The tensors that the loader has made itself, or has given other memory.
    effects: set[Hashable]  # Its changes to the attributes of layers and parameters.
    at_assignments: set[int]  # The tensors that it had last drawn whenever it assigned to one of those attributes.


class Untraceable(Exception):
    """The dry run failed, and that says nothing of a real load."""


def dry_run(loadable: Loadable, offered: Sequence[Offered]) -> Recording:
    """Record what the loader does with these tensors. Raises `MismatchError` for those that a real load would fail on.

    A tensor whose loader fails is tried again with made-up values, and so are all whose names differ from it only in
    numbers. If that works they are opaque. If it fails in the same way, the tensor is at fault.
    """
    with_values: set[str] = set()  # This and the keys of `refusals` are name patterns.
    refusals: dict[str, str] = {}
    while len(refusals) < _MOST_REFUSALS:
        left = [tensor for tensor in offered if pattern(tensor.name) not in refusals] if refusals else offered
        drawn: list[Offered] = []
        try:
            recording = _attempt(loadable, left, with_values, drawn)
        except Exception as error:
            culprit = _culprit(loadable, drawn, with_values, error)
            if culprit is not None and pattern(culprit.name) not in with_values:
                with_values.add(pattern(culprit.name))
                continue
            if culprit and not isinstance(error, NeedsValues) and _same(error, _failure_of(loadable, [culprit], set())):
                refusals[pattern(culprit.name)] = _explain(culprit, error, loadable.model)
                continue
            if not refusals:
                raise Untraceable(repr(error)) from error
        break
    if refusals:
        raise MismatchError("the engine's loader fails on " + "; ".join(refusals.values()))
    return recording


def pattern(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _attempt(loadable: Loadable, offered: Sequence[Offered], with_values: Set[str], drawn: list[Offered]) -> Recording:
    opaque, at_assignments = set[int](), set[int]()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for tensor in offered:
            drawn.append(tensor)
            if with_values and pattern(tensor.name) in with_values:
                opaque.add(tensor.number)
                recorder.has_values = True
                yield tensor.name, recorder.made_up(tensor.number, tensor.shape, tensor.dtype)
            else:
                recorder.has_values = len(drawn) > 1 and drawn[-2].number in opaque  # A loader may look one ahead.
                yield tensor.name, recorder.stand_in(tensor.number, tensor.shape, tensor.dtype)

    def on_assignment() -> None:
        at_assignments.update(tensor.number for tensor in drawn[-2:])  # A loader may look one ahead.

    with _on_meta(loadable) as targets:
        recorder = Recorder(targets)
        storages = {target: tensor.untyped_storage() for target, tensor in targets.items()}
        for target, tensor in targets.items():
            if tensor.is_meta and callable(loader := getattr(tensor, "weight_loader", None)):
                # Some of SGLang's parameters keep their loader behind a property that cannot be set.
                fixed = isinstance(found := getattr(type(tensor), "weight_loader", None), property) and not found.fset
                setattr(tensor, "_" * fixed + "weight_loader", _watched(loader, recorder, target.layer))
        questions = DeviceQuestions(loadable.stock_loaders, recorder.asked_for_device)
        with changes_to(loadable.model, on_assignment) as effects, torch.no_grad(), recorder, questions:
            claimed = set(loadable.load_weights(weights()) or ())
        now = _tensors_of(loadable.model)
        # Assigning to a parameter or its `data` is no operator.
        replaced = {t for t in {*targets, *now} if t not in now or now[t].untyped_storage() is not storages.get(t)}
        recorder.computed_layers.update(target.layer for target in replaced)
        opaque |= recorder.computed_from | recorder.still_held()
    return Recording(recorder, targets, opaque, claimed | set(map(str, replaced)), replaced, effects, at_assignments)


def _watched(loader: Callable[..., Any], recorder: Recorder, layer: str) -> Callable[..., Any]:
    @wraps(loader)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with recorder.loader_call(layer, args[1] if len(args) > 1 else kwargs.get("loaded_weight")):
            return loader(*args, **kwargs)

    return watched


@contextmanager
def _on_meta(loadable: Loadable) -> Iterator[dict[ParameterName, Tensor]]:
    """Give every layer stand-ins for its tensors and copies of its containers. Afterwards all is put back."""
    saved = {layer: dict(vars(layer)) for layer in loadable.model.modules()}
    try:
        for layer, attributes in saved.items():
            stand_ins = loadable.stand_ins(layer)
            vars(layer).update(with_own_containers(attributes))
            for name, tensor in stand_ins.items():
                if hasattr(layer, name):
                    delattr(layer, name)
                if isinstance(tensor, torch.nn.Parameter):
                    layer.register_parameter(name, tensor)
                elif tensor is not None:
                    layer.register_buffer(name, tensor, name not in attributes["_non_persistent_buffers_set"])
        yield _tensors_of(loadable.model)
    finally:
        for layer, attributes in saved.items():
            vars(layer).clear()
            vars(layer).update(attributes)


def with_own_containers(value: Any, depth: int = 4) -> Any:
    """A copy of nested containers, since a loader may keep tensors in a dict within a dict."""
    if not (depth and isinstance(value, dict | list | set)):
        return value
    own: Any = copy(value)
    for key, item in own.items() if isinstance(own, dict) else enumerate(own) if isinstance(own, list) else ():
        if isinstance(item, dict | list | set):
            own[key] = with_own_containers(item, depth - 1)
    return own


def _tensors_of(model: Module) -> dict[ParameterName, Tensor]:
    return {
        ParameterName(name, attribute): tensor
        for name, layer in model.named_modules()
        for attribute, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None
    }


def _failure_of(loadable: Loadable, offered: Sequence[Offered], with_values: Set[str]) -> Exception | None:
    try:
        _attempt(loadable, offered, with_values, [])
    except Exception as error:
        return error
    return None


def _culprit(loadable: Loadable, drawn: list[Offered], with_values: Set[str], error: Exception) -> Offered | None:
    """The tensor that fails alone as the whole did: nearly always the last one drawn. Otherwise found by halving."""

    def fails(tensors: Sequence[Offered]) -> bool:
        return _same(error, _failure_of(loadable, tensors, with_values))

    suspects = drawn[-1:] if drawn and fails(drawn[-1:]) else drawn
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = next(filter(fails, halves), [])
    return suspects[0] if suspects and not fails([]) else None


def _same(one: Exception, other: Exception | None) -> bool:
    return type(one) is type(other) and str(one) == str(other)


def _explain(tensor: Offered, error: Exception, model: Module) -> str:
    text = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
    return f"{tensor.name!r} of shape {list(tensor.shape)} ({text}){_likely_cause(tensor, error, model)}"


def _likely_cause(tensor: Offered, error: Exception, model: Module) -> str:
    name, parts = tensor.name, tensor.name.split(".")
    if wrapper := wrapper_in(name):
        return f": {wrapper}; publish model_tensors(model), which sees through wrappers before any rename= applies"
    if any(part.startswith("lora_") for part in parts):
        return ": it is a LoRA adapter's; pass the module itself to publish, which merges it"
    if parts[-2:] == ["lm_head", "weight"] and not any(path.endswith("lm_head") for path, _ in model.named_modules()):
        return ": the engine uses its embedding as its head; tie them in the trainer too, with model.tie_weights()"
    if parts[-1].endswith(("scale", "scales", "scale_inv", "qweight", "qzeros")):
        return ": the checkpoint may be quantised otherwise than the engine's"
    if isinstance(error, AssertionError | RuntimeError | IndexError) or "shape" in str(error)[:200]:
        if rows := _other_vocabulary(tensor, model):
            return (
                f": it has rows for {tensor.shape[0]} tokens, and the engine's vocabulary has {rows}. After "
                "resize_token_embeddings, save the model with its config, and start the engine from that folder"
            )
        return (
            f": its shape probably does not fit this {type(model).__name__}; start the engine with the trainer's config"
        )
    return (
        f": this {type(model).__name__} has no such tensor. If it is a value head's or another extra module's, publish "
        "model_tensors(model, exclude=[that module's name]); or drop it or change its name with rename="
    )


def _other_vocabulary(tensor: Offered, model: Module) -> int | None:
    """The size of the engine's vocabulary, if the tensor is an embedding or a head that differs only in that."""
    if len(tensor.shape) != 2 or not _OF_VOCABULARY.search(tensor.name):
        return None
    layers = [vars(layer) for layer in model.modules() if "org_vocab_size" in vars(layer)]
    sizes = [layer["org_vocab_size"] for layer in layers if layer.get("embedding_dim") == tensor.shape[1]]
    return int(sizes[0]) if sizes and tensor.shape[0] not in sizes else None
