"""The target of `receive_into` as named entries, and the steps that make a module take the values written to them."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.devices.interface import PLAIN_TENSORS
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.dtypes import is_wide
from checkpoint_engine.sources.memory.subclasses import inner_tensors, is_wrapper
from checkpoint_engine.sources.shards import Piece, Shards, is_sharded, shards_of

_EXTRA = "_extra_state"


class StateDictTarget:
    """A state dict, whose entries are filled in place and need no loading afterwards.

    `entries` has a tensor or `Shards` for each name. `values` names the state that no update can carry.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.entries = {name: held for name, value in state.items() if (held := _entry(name, value)) is not None}
        self.values: list[str] = []

    def entry_for(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | Shards | None:
        """Where a checkpoint's tensor is to be written."""
        return self.entries.get(name)

    def unloadable(self, names: Collection[str]) -> set[str]:
        """The entries among `names` whose new values would be lost."""
        return set()

    def load(self, names: Collection[str]) -> None:
        """Called once these entries have been written."""


class ModuleTarget(StateDictTarget):
    """A module. If its `state_dict` returns copies, or its loading runs code, `load_state_dict` is called last."""

    def __init__(self, module: Module) -> None:
        self._module, self._modules = module, list(module.modules())
        self._state = self._state_dict()
        self._extras = {key for key in self._state if key.rpartition(".")[2] == _EXTRA}
        self._open: set[str] = set()  # Entries of extra state that take a tensor of any shape and dtype.
        super().__init__({key: value for key, value in self._state.items() if key not in self._extras})
        self.values = [key for key in self._state if key not in self.entries and key not in self._extras]
        self.values = [key for key in self.values if self._state[key] is not None]
        for key in sorted(self._extras):
            _rebuilt(self._state[key], key, self._note_extra)
        stock = not self._extras and not any(map(_saves_its_own_way, self._modules))
        self._copies = set() if stock else self._not_live()
        # A wrapper's `copy_` may rebind its attributes, which the parameter that it was detached from would not see.
        self._copies.update(
            name for name, held in self.entries.items() if isinstance(held, Tensor) and is_wrapper(held)
        )
        self._tie_copies()

    def _state_dict(self) -> dict[str, Any]:
        with self._in_shards():
            return self._module.state_dict()

    def _in_shards(self) -> AbstractContextManager[object]:
        """Have FSDP1 use sharded state dicts, whatever the user has set. Its other types are larger, or incomplete."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        context: AbstractContextManager[object] = nullcontext()
        if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in self._modules):
            context = fsdp.FullyShardedDataParallel.state_dict_type(self._module, fsdp.StateDictType.SHARDED_STATE_DICT)
        return context

    def _note_extra(self, name: str, value: Any) -> Any:
        if (held := _entry(name, value)) is not None:
            self.entries[name] = held
        elif value is not None:
            self.values.append(name)
        if value is None or type(value) in PLAIN_TENSORS:
            self._open.add(name)
        return value

    @cached_property
    def _registered(self) -> list[Tensor]:
        tensors = (chain(module._parameters.values(), module._buffers.values()) for module in self._modules)
        return [t for t in chain.from_iterable(tensors) if t is not None and not torch.nn.parameter.is_lazy(t)]

    def _not_live(self) -> set[str]:
        """The entries that do not lie in the memory of a parameter or buffer."""
        live = set().union(*map(_storages, self._registered))
        return {name for name, held in self.entries.items() if name in self._open or not _storages(held) <= live}

    def _tie_copies(self) -> None:
        """Copies of one parameter become one entry, so that they count as tied."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name in sorted(self._copies & self._state.keys() - self._extras):
            if (tensor := self._attribute(name)) is not None:
                other = first.setdefault(id(tensor), (name, tensor))[0]
                self.entries[name], self._state[name] = self.entries[other], self._state[other]

    def _path(self, name: str) -> list[Module]:
        """The modules on the way to an entry, as far as its name leads."""
        path = [self._module]
        for step in name.split(".")[:-1]:
            if not isinstance(child := getattr(path[-1], step, None), Module):
                break
            path.append(child)
        return path

    def _attribute(self, name: str) -> Tensor | None:
        found: object = self._module
        for step in name.split("."):
            found = getattr(found, step, None)
        return found if isinstance(found, Tensor) else None

    def entry_for(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | Shards | None:
        if name in self._open and dtype is not None and self._has_loader(name):
            device = getattr(self.entries.get(name), "device", "cpu")
            self.entries[name] = torch.empty(shape, dtype=dtype, device=device)
            self._copies.add(name)
        return self.entries.get(name)

    def _has_loader(self, name: str) -> bool:
        path = self._path(name)
        leaf = name.split(".")[len(path) - 1]
        if leaf == _EXTRA and _overrides(path[-1], "set_extra_state"):
            return True
        registered = name.count(".") == len(path) - 1 and (leaf in path[-1]._parameters or leaf in path[-1]._buffers)
        return registered or any(map(_loads_its_own_way, path))

    def unloadable(self, names: Collection[str]) -> set[str]:
        """The copies that no loader reads. An unregistered live tensor is exempt: it keeps its memory between calls."""
        if not (suspects := [name for name in self._copies.intersection(names) if not self._has_loader(name)]):
            return set()
        again = ModuleTarget(self._module).entries
        return {
            name for name in suspects if name not in again or _storages(again[name]) != _storages(self.entries[name])
        }

    def load(self, names: Collection[str]) -> None:
        copies = self._copies.intersection(names)
        if not (copies or any(map(_loads_its_own_way, self._modules))):
            return
        state: Any = OrderedDict((key, value) for key, value in self._state.items() if key in names)
        state._metadata = getattr(self._state, "_metadata", None)
        for key in self._extras:
            if key in names or any(name.startswith(f"{key}.") for name in copies):
                state[key] = _rebuilt(self._state[key], key, self._new_extra)
        # Tensors that were made in inference mode can be written only in it, and others must not become such.
        with torch.inference_mode(any(map(Tensor.is_inference, self._registered))), torch.no_grad(), self._in_shards():
            result = self._module.load_state_dict(state, strict=False)
        if getattr(result, "unexpected_keys", None):
            self._require_taken([name for name in sorted(copies) if self._attribute(name) is None])

    def _new_extra(self, name: str, value: Any) -> Any:
        return self.entries.get(name, value) if name in self._open else value

    def _require_taken(self, names: list[str]) -> None:
        """Raises unless the module now has these entries' values. Its own loading code may have dropped them."""
        now = ModuleTarget(self._module).entries if names else {}
        lost = [
            repr(name)
            for name in names
            if name not in now or not all(map(same_values, tensors_of(now[name]), tensors_of(self.entries[name])))
        ]
        if lost:
            raise MismatchError(f"the module's load_state_dict did not take {name_some(lost)}")


def tensors_of(entry: Tensor | Shards) -> list[Tensor]:
    return [piece.tensor for piece in entry.pieces] if isinstance(entry, Shards) else [entry]


def same_values(held: Tensor, given: Tensor) -> bool:
    """Whether copying `given` would leave `held` as it is. A NaN equals itself."""
    if held.shape != given.shape:
        return False
    if is_wrapper(held):
        return all(map(same_values, inner_tensors(held), inner_tensors(held.clone().copy_(given))))
    pair = [t.detach().resolve_conj().contiguous() for t in (held, given.to(held.device, held.dtype))]
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(held.itemsize, torch.uint8)
    if torch.equal(*(t.as_strided((t.numel(),), (1,)).view(word) for t in pair)):
        return True
    # The bits of a NaN that is cast depend on the kernel, and so on the strides.
    return is_wide(held.dtype) and torch.allclose(pair[0], pair[1], 0, 0, equal_nan=True)


def _entry(name: str, value: Any) -> Tensor | Shards | None:
    if type(value) in PLAIN_TENSORS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, list | tuple) and value and all(isinstance(item, Piece) for item in value):
        return Shards(list(value))
    if is_sharded(value):
        return shards_of(name, value)
    return value if isinstance(value, Tensor) else None


def _storages(value: Any) -> set[object]:
    """Keys that identify the memory of an entry or a parameter."""
    if type(value) not in PLAIN_TENSORS:
        if isinstance(value, Shards):
            return set().union(*map(_storages, tensors_of(value)))
        if torch.nn.parameter.is_lazy(value):
            return set()
        if is_wrapper(value) and (inner := inner_tensors(value)):
            return set().union(*map(_storages, inner))
    if is_wrapper(value) or value.layout is not torch.strided:
        return {id(value)}
    return {(value.device, value.untyped_storage().data_ptr())} if value.numel() else set()


def _rebuilt(value: Any, path: str, leaf: Callable[[str, Any], Any]) -> Any:
    """Nested state with what `leaf` makes of each value and its dotted name. Unchanged containers are kept."""
    if not isinstance(value, Mapping | list | tuple):
        return leaf(path, value)
    old = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    new = {key: _rebuilt(item, f"{path}.{key}", leaf) for key, item in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    return new if isinstance(value, Mapping) else getattr(value, "_make", type(value))(new.values())


def _overrides(module: Module, *methods: str) -> bool:
    cls: type = type(module)
    return _class_overrides(cls, methods) or not vars(module).keys().isdisjoint(methods)


@lru_cache(1024)
def _class_overrides(cls: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(cls, name) is not getattr(Module, name) for name in methods)


def _saves_its_own_way(module: Module) -> bool:
    return bool(module._state_dict_hooks) or _overrides(module, "state_dict", "_save_to_state_dict")


def _loads_its_own_way(module: Module) -> bool:
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or _overrides(module, "load_state_dict", "_load_from_state_dict")
