"""Note each layer as SGLang builds it, and what its processing does to it at start-up.

A layer is built in the checkpoint's form. Processing then quantises or repacks it for the kernels, and SGLang keeps no
record from which it could be loaded again.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.tracing.dry_run import with_own_containers
from checkpoint_engine.engines.tracing.replay import alike, on_meta
from checkpoint_engine.errors import MismatchError, name_some

logger = logging.getLogger(__name__)

_PROCESS = "process_weights_after_loading"
_RECORD = "_checkpoint_engine_built"
_MOST_INITIAL_VALUES = 4096  # Enough for a scale for each projection of each expert.

Forms = dict[tuple[int, str], tuple[torch.dtype, torch.Size]]


class BuiltLayer:
    """A layer with a quantisation method, as it was before any weight was loaded. It holds none of the weights.

    Attributes:
        owners: The layer, and the objects that take part in its processing: its method, scheme and kernel.
        states: The attributes of each of those.
        parameters: The layer's own, on the meta device.
        initial: The values of the small ones, such as the default of a scale that a checkpoint may lack.
        is_tied: Whether another layer has one of those parameters too.

    Known from the first processing:
        processed: The forms of the owners' tensors after it. None until then.
        numbers: The layer's floats that it set, such as the KV cache's scales.
        settings: The layer's flags and numbers that the model had set between the building and the processing.
        default_dtype: torch's default at the time.
        unchanged_biases: The biases that it left alone, and that an update may therefore leave out.
        is_repacked: Whether it was seen to change the layer's tensors.
        runs_collective: Whether it needs the other workers.
    """

    def __init__(self, layer: Module, is_tied: bool) -> None:
        self.layer, self.owners, self.is_tied = layer, _with_helpers(layer, []), is_tied
        self.states: list[dict[str, Any]] = [with_own_containers(vars(owner)) for owner in self.owners]
        own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        self.parameters: dict[str, Tensor] = {name: on_meta(parameter) for name, parameter in own.items()}
        self.states[0]["_parameters"] |= self.parameters
        small = (name for name in own if own[name].numel() <= _MOST_INITIAL_VALUES)
        self.initial = {name: own[name].data.to("cpu", copy=True) for name in small}
        self.processed: Forms | None = None
        self.numbers: dict[str, float] = {}
        self.settings: dict[str, object] = {}
        self.default_dtype = torch.get_default_dtype()
        self.unchanged_biases: set[str] = set()
        self.is_repacked = self.runs_collective = False

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    @property
    def needs_staging(self) -> bool:
        """A quantised layer always does: its processing may launch kernels that change its tensors unseen."""
        return self.is_repacked or is_quantised(self.layer)

    def _tensors(self) -> dict[tuple[int, str], Tensor]:
        return {(n, name): tensor for n, owner in enumerate(self.owners) for name, tensor in tensors_of(owner).items()}

    def _forms(self) -> Forms:
        return {place: (tensor.dtype, tensor.shape) for place, tensor in self._tensors().items()}

    def _marks(self) -> dict[tuple[int, str], object]:
        return {
            place: (t.data_ptr(), t.dtype, t.shape, t.stride(), {name: id(value) for name, value in vars(t).items()})
            for place, t in self._tensors().items()
        }

    def unlike_start(self) -> list[str]:
        """The names of the tensors that the first processing left, and that the layer now lacks in that form."""
        now = self._forms()
        return [place[1] for place, form in (self.processed or {}).items() if now.get(place) != form]

    def require_same_numbers(self, path: str) -> None:
        """Raises if processing has given one of `numbers` another value. CUDA graphs and KV pools hold the old one."""
        if changed := [name for name, value in self.numbers.items() if getattr(self.layer, name) != value]:
            raise MismatchError(
                f"these weights change {name_some(changed)} of {path}, which the engine has fixed in its kernels at "
                "its start: leave the KV cache's scales out of the checkpoint, or start it from files with the same"
            )

    @contextmanager
    def first_processing(self) -> Iterator[None]:
        layer, own = self.layer, dict(self.layer.named_parameters(recurse=False))
        self.processed, self.default_dtype = {}, torch.get_default_dtype()
        plain = ((name, value) for name, value in vars(layer).items() if isinstance(value, int | float | str))
        self.settings = {name: value for name, value in plain if self.states[0].get(name) is not value}
        biases = {name: (own[name].data, own[name].data.clone()) for name in own if name.endswith("bias")}
        earlier = dict(vars(layer))
        marks, collectives, uses = self._marks(), _collectives_so_far(), _Uses(list(own.values()))
        with nullcontext() if is_quantised(layer) else uses:
            yield
        self.processed, self.runs_collective = self._forms(), _collectives_so_far() != collectives
        floats = ((name, value) for name, value in vars(layer).items() if isinstance(value, float))
        self.numbers = {name: value for name, value in floats if earlier.get(name) is not value}
        now = tensors_of(layer)
        reshaped = any(not alike(now.get(name), like) for name, like in self.parameters.items())
        self.is_repacked = uses.seen or reshaped or self._marks() != marks
        for name, (memory, values) in biases.items():
            if alike(now.get(name), memory) and now[name].data_ptr() == memory.data_ptr() and memory.equal(values):
                self.unchanged_biases.add(name)


class _Uses(TorchDispatchMode):
    """Notes whether any operator reads or writes these tensors. A permutation in place leaves no other sign."""

    def __init__(self, tensors: list[Parameter]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen = False
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or self.seen):
            given = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            self.seen = any(tensor.untyped_storage().data_ptr() in self._addresses for tensor in given)
        return func(*args, **(kwargs or {}))


def _collectives_so_far() -> int:
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        with suppress(RuntimeError):  # Not every backend counts its collectives.
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def note_built(model: Module) -> None:
    owners = Counter(id(parameter) for layer in model.modules() for parameter in layer.parameters(recurse=False))
    for layer in model.modules():
        method, own = getattr(layer, "quant_method", None), list(layer.parameters(recurse=False))
        if hasattr(type(method), _PROCESS) and all(map(is_plain, own)):
            try:
                vars(layer)[_RECORD] = BuiltLayer(layer, is_tied=any(owners[id(parameter)] > 1 for parameter in own))
                _watch_processing(type(method))  # type: ignore[arg-type]
            except Exception:  # The server must start even so. An update is refused if it needs this record.
                logger.exception("a %s cannot be noted for later weight updates", type(layer).__name__)


@cache
def _watch_processing(kind: type) -> None:
    @around(kind, _PROCESS)
    def process(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        built = getattr([*args, *kwargs.values()][-1], "__dict__", {}).get(_RECORD)
        with built.first_processing() if built and built.processed is None else nullcontext():
            return original(*args, **kwargs)


def built_of(layer: Module) -> BuiltLayer | None:
    """None unless the layer was seen both as it was built and as it was processed."""
    built: BuiltLayer | None = vars(layer).get(_RECORD)
    return built if built and built.processed is not None else None


def is_quantised(layer: Module) -> bool:
    state = vars(layer)  # A module is slow to say that it lacks an attribute.
    name = type(state.get("quant_method") or state["_modules"].get("quant_method")).__name__
    return name not in ("NoneType", "PackWeightMethod") and "Unquantized" not in name


def is_plain(parameter: Parameter) -> bool:
    """False for a tensor that has no shape or memory yet, or is of a class with a layout of its own."""
    is_unset = isinstance(parameter, torch.nn.UninitializedParameter) or parameter.is_meta
    return not is_unset and type(parameter.data) is Tensor


def tensors_of(owner: object) -> dict[str, Tensor]:
    """An object's parameters, buffers and other attributes that are tensors."""
    state = vars(owner)
    held = state | state.get("_parameters", {}) | state.get("_buffers", {})
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def _with_helpers(owner: Any, found: list[Any]) -> list[Any]:
    found.append(owner)
    for value in (*vars(owner).values(), *vars(owner).get("_modules", {}).values()):
        helps = hasattr(type(value), _PROCESS) and hasattr(value, "__dict__")
        is_layer = isinstance(value, Module) and hasattr(value, "quant_method")
        if helps and not is_layer and not any(value is other for other in found):
            _with_helpers(value, found)
    return found
