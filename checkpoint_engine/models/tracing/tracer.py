"""Stand-ins, and the dispatch mode that follows a conversion's operators on them.

Every operator goes on the tape. One that only moves or maps elements also gives its result an origin. Any other leaves
the origin unknown, and so does every write that cannot be followed, for all views of that storage.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.models.tracing.origins import Origin, Origins, Step
from checkpoint_engine.models.tracing.outside import Outside
from checkpoint_engine.models.tracing.tape import Call, Node, Replay

_aten = torch.ops.aten
_FACTORIES = (_aten.empty.memory_format, _aten.empty_strided.default, _aten.zeros.default)
_BLANK = (
    *_FACTORIES,
    _aten.empty_like.default,
    _aten.zeros_like.default,
    _aten.new_empty.default,
    _aten.new_zeros.default,
)
_UNMARKED_VIEWS = (_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes)
_LAZY_VIEWS = (_aten._conj, _aten._neg_view)  # They change values by a flag of the tensor.
# The elementwise operators that round the same in a tile as in the whole tensor. On the CPU, `exp` and its like do not.
_EXACT = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "abs", "round", "floor", "ceil", "clamp", "clamp_min", "clamp_max"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "logical_not"}
)
_COLLECTIVES = dist.all_gather.__module__ if dist.is_available() else None


class NeedsValues(BaseException):
    """The conversion looks at a tensor's values. As a `BaseException`, this is not caught by the conversion."""


class CannotFollow(BaseException):
    """The conversion does something that neither an origin nor the tape can express."""


@dataclass(eq=False)
class _Storage:
    base: Strided  # Of the tensor that was made with it.
    dtype: torch.dtype
    origin: Origin | None  # Of that tensor, as it is now.
    writes: list[Call] = field(default_factory=list)
    is_in_numpy: bool = False  # An array has a copy of it, which a write would not reach.


class StandIn(Tensor):
    """A tensor with no values. It claims to be on the CPU, since conversions make their indices on its device."""

    tracer: "Tracer"
    memory: _Storage
    place: Strided
    node: Node

    def __new__(cls, tracer: "Tracer", memory: _Storage, place: Strided, dtype: torch.dtype, node: Node) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(cls, *place, dtype=dtype, device="cpu")  # type: ignore[arg-type]
        made.tracer, made.memory, made.place, made.node = tracer, memory, place, node
        return made

    def __init__(self, *args: object) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({list(self.place.shape)})"

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Torch's own setter would replace only the shape, and no dispatch mode would see it."""
        if not isinstance(other, StandIn):
            raise CannotFollow("it assigns a tensor from elsewhere to the .data of one of its inputs")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(vars(other))

    def data_ptr(self) -> int:
        """Conversions compare addresses to find tied weights, so different storages must have different ones."""
        return (id(self.memory) << 8) + self.place.offset * self.itemsize

    def tolist(self) -> Any:
        return self.tracer.values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.tracer.values_of(self).numpy()
        values.flags.writeable = False  # A write to it would not reach this tensor.
        self.memory.is_in_numpy = True
        return values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__module__", None) == _COLLECTIVES:
                tracer = next(leaf.tracer for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StandIn))
                return tracer.follow_collective(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CannotFollow(f"it runs {func} on another thread, or on a tensor that it kept from an earlier call")


class Tracer(TorchDispatchMode):
    """One run of one conversion.

    Attributes:
        outside: The plain tensors that the run has made and read.
        gathered_by: For each input, the process groups of the all-gathers that were given some of it.
    """

    def __init__(self, width: int, evaluate: Callable[[Replay], Tensor] | None) -> None:
        """`width` is the most dimensions of any input. Without `evaluate`, a look at values raises `NeedsValues`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.outside = Outside()
        self.gathered_by: dict[str, set[Any]] = {}
        self._origins, self._evaluate = Origins(width), evaluate
        self._calls = 0
        self._forms: dict[Hashable, Any] = {}

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> StandIn:
        place = Strided.of(torch.empty(shape, device="meta"))
        memory = _Storage(place, dtype, self._origins.of_input(name, place.shape))
        return StandIn(self, memory, place, dtype, Node(memory.writes, source=name))

    def tied_to(self, other: StandIn) -> StandIn:
        return StandIn(self, other.memory, other.place, other.dtype, other.node)

    def origin(self, tensor: object) -> Origin | None:
        """What a tensor is made of at this moment, if that is known."""
        if not isinstance(tensor, StandIn) or tensor.dtype != tensor.memory.dtype:
            return None
        return self._origins.viewed(tensor.memory.origin, tensor.place, tensor.memory.base)

    def replay(self, tensor: StandIn) -> Replay:
        """How to make a tensor as it is at this moment."""
        return Replay.of(tensor.node, self._calls)

    def kept(self, tensor: Tensor) -> Tensor:
        """A plain tensor as it is at this moment. Only a run that may look at values can write to one from outside."""
        self.outside.note_read(tensor)
        with _disable_current_modes():
            return tensor.detach() if tensor in self.outside and self._evaluate is None else tensor.detach().clone()

    def values_of(self, tensor: StandIn) -> Tensor:
        replay = self.replay(tensor)
        if replay.inputs and self._evaluate is None:
            raise NeedsValues
        with _disable_current_modes():
            values = (self._evaluate(replay) if self._evaluate else replay.run({})).to("cpu", copy=True)
        self.outside.note_made(values)
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _aten.lift_fresh.default:
            return self.outside.note_made(args[0])
        if torch.is_inference_mode_enabled():  # Operators such as `contiguous` would arrive whole, and pass for views.
            raise CannotFollow("it runs in torch.inference_mode(), where it must use torch.no_grad()")
        is_traced = func in _FACTORIES and (kwargs.get("dtype") or torch.get_default_dtype()).is_floating_point
        may_communicate = func.namespace == "_c10d_functional"
        for tensor in _tensors((*args, *kwargs.values())):
            if isinstance(tensor, StandIn):
                is_traced = True
            else:
                self.outside.note_read(tensor)
                may_communicate |= type(tensor) not in PLAIN_TENSORS
        # A rank may trace without the others, so no collective may really run. All ranks look at values together.
        if may_communicate and self._evaluate is None:
            raise NeedsValues
        changes_form = torch.Tag.inplace_view in func.tags or func.overloadpacket in _LAZY_VIEWS
        if func.namespace == "c10d" or (is_traced and changes_form):
            raise CannotFollow(f"it calls {func}")
        if func._schema.is_mutable:
            return self._write(func, args, kwargs)
        if not is_traced or (forms := self._forms_of(func, args, kwargs)) is None:
            return self._run_on_values(func, args, kwargs)
        call = self._record(func, args, kwargs)
        if isinstance(forms, _Form):
            return self._result(call, forms, self._follow(func, args, kwargs, forms.dtype), args)
        return type(forms)(self._result(call, form, None, args) for form in forms)

    def _run_on_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operator on plain tensors, or one whose result is no tensor or has a shape that depends on values."""
        args, kwargs = tree_map_only(StandIn, self.values_of, (args, kwargs))
        result = func(*args, **kwargs)
        return result if _is_view(func) or func._schema.is_mutable else self.outside.note_made(result)

    def _forms_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The form of each tensor that an operator returns, from a run on the meta device. None if that fails."""
        key = func, _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._forms:
            args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            try:
                made = func(*args, **{**kwargs, **({"device": torch.device("meta")} if "device" in kwargs else {})})
                self._forms[key] = _Form.of(made) if isinstance(made, Tensor) else type(made)(map(_Form.of, made))
            except Exception:  # If the fault is the conversion's own, it shows again on real values.
                self._forms[key] = None
        return self._forms[key]

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], is_collective: bool = False) -> Call:
        def kept(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(kept, value))
            if isinstance(value, StandIn):
                return value.node
            return self.kept(value) if isinstance(value, Tensor) else value

        self._calls += 1
        return Call(self._calls - 1, func, kept(tuple(args)), {k: kept(v) for k, v in kwargs.items()}, is_collective)

    def _result(self, call: Call, form: "_Form", origin: Origin | None, args: Any) -> StandIn:
        memory = args[0].memory if _is_view(call.function) else _Storage(form.place, form.dtype, origin)
        call.results.append(node := Node(memory.writes, call=call))
        return StandIn(self, memory, form.place, form.dtype, node)

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Origin | None:
        """The origin of the new tensor that an operator returns."""
        origins = self._origins
        if _is_view(func):
            return None
        if func in _BLANK:
            return origins.unwritten(self._forms_of(func, args, kwargs).place.shape)
        if func in (_aten.cat.default, _aten.stack.default):
            parts, stacks = [part for part in args[0] if part.numel()], func is _aten.stack.default
            dim = (args[1] if len(args) > 1 else 0) % (parts[0].ndim + stacks) if parts else 0
            return origins.joined([self._cast(part, dtype) for part in parts], dim, stacks)
        if func in (_aten.clone.default, _aten._to_copy.default):
            return self._cast(args[0], dtype)
        if func is _aten.flip.default:
            return origins.flipped(self.origin(args[0]), args[1])
        if func in (_aten.index_select.default, _aten.index.Tensor):
            indices = [args[1:3]] if func is _aten.index_select.default else list(enumerate(args[1]))
            (dim, index), *others = (pair for pair in indices if pair[1] is not None)
            if not others and not isinstance(index, StandIn) and index.dtype in (torch.int32, torch.int64):
                return origins.taken(self.origin(args[0]), dim, index.cpu().numpy())
        return self._mapped(func, args, kwargs)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Origin | None:
        origin = self.origin(tensor)
        return origin.then(Step.cast(dtype)) if origin and tensor.dtype != dtype else origin

    def _mapped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Origin | None:
        """The origin of an exact elementwise operator's result, if its first argument is its only tensor."""
        # An `alpha` may fuse a multiplication into the addition.
        is_exact = func.overloadpacket.__name__.removesuffix("_") in _EXACT and "alpha" not in kwargs
        if is_exact and not any(True for _ in _tensors((*args[1:], *kwargs.values()))):
            origin = self.origin(args[0])
            return origin and origin.then(Step(func, tuple(args[1:]), tuple(kwargs.items())))
        return None

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        names = [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        written = list(_tensors(given.get(name) for name in names))
        if not (targets := [tensor for tensor in written if isinstance(tensor, StandIn)]):
            if self._evaluate is None and any(tensor in self.outside for tensor in written):
                raise NeedsValues  # The write must happen at every step, and once.
            return self._run_on_values(func, args, kwargs)
        if len(targets) < len(written) or len(func._schema.returns) > 1:
            raise CannotFollow(f"it calls {func}")
        if (
            targets[0] is not args[0]
            and func._schema.returns
            and self._forms_of(func, args, kwargs) != _Form.of(targets[0])
        ):
            raise CannotFollow(f"it calls {func} with an out= of another shape than the result")
        call, values = self._record(func, args, kwargs), None
        if len(targets) == 1 and targets[0] is args[0]:
            is_copy = func is _aten.copy_.default
            values = self._cast(args[1], args[0].dtype) if is_copy else self._mapped(func, args, kwargs)
        for target in targets:
            self._overwrite(target, call, values)
        return targets[0] if func._schema.returns else None

    def _overwrite(self, target: StandIn, call: Call, values: Origin | None) -> None:
        if target.memory.is_in_numpy:
            raise CannotFollow("it writes to a tensor after calling its numpy()")
        memory, values = target.memory, values if target.dtype == target.memory.dtype else None
        memory.origin = self._origins.overwritten(memory.origin, target.place, memory.base, values)
        memory.writes.append(call)

    def follow_collective(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Nothing is sent. An all-gather puts this rank's shard among others', and any other collective is replayed."""
        given = inspect.signature(func).bind(*args, **kwargs).arguments
        tensors = list(_tensors(given.values()))
        if given.get("async_op") or not all(isinstance(tensor, StandIn) for tensor in tensors):
            raise CannotFollow(f"it calls {func.__name__} asynchronously, or with a tensor that is not a weight")
        call = self._record(func, args, kwargs, is_collective=True)
        if func.__name__ == "all_gather":
            own, position = self.origin(given["tensor"]), dist.get_rank(given.get("group"))
            for source in filter(None, (slot.source for slot in own.slots)) if own else ():
                self.gathered_by.setdefault(source, set()).add(given.get("group"))
            for number, output in enumerate(given["tensor_list"]):
                is_alike = own is not None and output.shape == given["tensor"].shape
                self._overwrite(
                    output, call, (own if number == position else own.elsewhere) if own and is_alike else None
                )
        else:
            for tensor in tensors:
                self._overwrite(tensor, call, None)  # type: ignore[arg-type]


class _Form(NamedTuple):
    place: Strided
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tensor.place if isinstance(tensor, StandIn) else Strided.of(tensor), tensor.dtype)


def _is_view(func: Any) -> bool:
    return bool(func.is_view or func.overloadpacket in _UNMARKED_VIEWS)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _signature(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return _Form.of(value) if isinstance(value, Tensor) else (type(value), value)


def _on_meta(tensor: Tensor) -> Tensor:
    """A meta tensor of the same shape, strides and offset, with a storage large enough for any view of it."""
    return torch.empty(1 << 56, dtype=tensor.dtype, device="meta").as_strided(*_Form.of(tensor).place)
