"""The calls of a conversion that reach a tensor's memory without an operator, and so bypass the tracer."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from checkpoint_engine.models.tracing.tracer import CannotFollow, StandIn, Tracer

_READS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.new_tensor, torch.tensor, torch.as_tensor})
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class DirectAccess(TorchFunctionMode):
    """Tells a tracer when a plain tensor is read as by `tolist()`, and refuses a stand-in as its `.data`."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            for leaf in tree_leaves(args):
                if isinstance(leaf, Tensor) and not isinstance(leaf, StandIn):
                    self._tracer.outside.note_read(leaf)
            # Torch reads the tensors in a list, as in `torch.tensor([a, b])`, straight from their memory.
            args = [arg if isinstance(arg, Tensor) else tree_map_only(StandIn, StandIn.item, arg) for arg in args]
        elif func == _SET_DATA and isinstance(args[1], StandIn) and not isinstance(args[0], StandIn):
            raise CannotFollow("it assigns one of its inputs to the .data of a tensor from elsewhere")
        return func(*args, **(kwargs or {}))
