"""Watch what a loader does besides calling operators: asking where a tensor lies, and changing the model's layers.

A replay would skip both. Loaders that ask often do more on a real device than they do on the meta device.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from checkpoint_engine.engines.tracing.recorder import NeedsValues

_BOOKKEEPING = ("loaded_shard_ids",)  # vLLM notes there which parts of a fused layer it has seen.
_PROPERTIES = ("is_meta", "device", "is_cpu", "is_cuda")
_QUESTIONS = {Tensor.get_device, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


class DeviceQuestions(TorchFunctionMode):
    """Calls `asked` with each meta tensor whose device is read, except by code in the `trusted` modules."""

    def __init__(self, trusted: tuple[str, ...], asked: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._trusted, self._asked = ("torch.", "checkpoint_engine.", *trusted), asked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _QUESTIONS or func is Tensor.data_ptr) and args[0].is_meta:
            caller = f"{sys._getframe(1).f_globals.get('__name__')}."
            if func is not Tensor.data_ptr and not caller.startswith(self._trusted):
                self._asked(args[0])
            elif caller.startswith("triton."):
                # Triton would launch its kernel on the null address, which ruins the process's CUDA context.
                raise NeedsValues("the loader launches a Triton kernel")
        return func(*args, **(kwargs or {}))


@contextmanager
def changes_to(model: Module, on_assignment: Callable[[], None]) -> Iterator[set[Hashable]]:
    """Collect the changes to the attributes of a model's layers and parameters. The set is complete after the block.

    Assigning an unchanged value counts: it may be a cache being reset.
    """
    changes, layers, before, assign = set[Hashable](), set(model.modules()), _attributes(model), Module.__setattr__

    def noting(layer: Module, name: str, value: Any) -> None:
        if layer in layers:
            changes.add((layer, name))
            on_assignment()
        assign(layer, name, value)

    with replaced_on_this_thread(Module, "__setattr__", noting):
        yield changes
    changes |= _attributes(model) - before


def _attributes(model: Module) -> set[Hashable]:
    """All that a loader can change without an assignment to a layer."""
    found: set[Hashable] = set()
    for layer in model.modules():
        containers = ((name, value) for name, value in vars(layer).items() if isinstance(value, dict | list | set))
        found.update((layer, name, len(value)) for name, value in containers if name not in _BOOKKEEPING)
    for name, parameter in model.named_parameters():
        found.add((name, parameter.shape, parameter.stride()))
        found.update((name, attribute, id(value)) for attribute, value in vars(parameter).items())
    return found


@contextmanager
def replaced_on_this_thread(owner: type, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    original, thread = getattr(owner, name), threading.get_ident()

    def method(*args: Any, **kwargs: Any) -> object:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
