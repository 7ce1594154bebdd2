"""The operators that a conversion ran. A result with no known origin is made by replaying those it depends on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of the traced run. An input has a `source`, and any other the `call` that returned it."""

    writes: list["Call"]  # All calls that changed its storage. Its views share this list.
    source: str | None = None
    call: "Call | None" = None


@dataclass(frozen=True, eq=False)
class Call:
    number: int
    function: Callable[..., Any]
    args: tuple[Any, ...]  # With nodes in place of the stand-ins, as in `kwargs`.
    kwargs: dict[str, Any]
    is_collective: bool = False
    results: list[Node | None] = field(default_factory=list)  # For each leaf of what it returned.


class Replay(NamedTuple):
    """The calls that one result depends on, in order."""

    result: Node
    calls: list[Call]
    inputs: list[Node]

    @classmethod
    def of(cls, result: Node, calls_so_far: int) -> "Replay":
        """Later calls may overwrite the result, and are left out."""
        nodes, calls, pending = {result: None}, set[Call](), [result]
        while pending:
            node = pending.pop()
            for call in filter(None, (node.call, *node.writes)):
                if call.number < calls_so_far and call not in calls:
                    calls.add(call)
                    given = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Node))
                    pending += (new := [node for node in given if node not in nodes])
                    nodes.update(dict.fromkeys(new))
        return cls(result, sorted(calls, key=lambda call: call.number), [n for n in nodes if n.source is not None])

    @property
    def sources(self) -> list[str]:
        return [node.source for node in self.inputs if node.source is not None]

    def run(self, wholes: Mapping[str, Tensor]) -> Tensor:
        """Replay the calls on `wholes`, the gathered sources, without changing them.

        It runs on the first one's device.
        """
        device = next((whole.device for whole in wholes.values()), None)
        values = {node: wholes[node.source or ""].to(device).contiguous() for node in self.inputs}
        values = {node: value.clone() if node.writes else value for node, value in values.items()}

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return values[leaf]
            if device is not None and isinstance(leaf, Tensor | torch.device):  # The stand-ins were on the CPU.
                return leaf.to(device) if isinstance(leaf, Tensor) else device
            return leaf

        with torch.no_grad():
            for call in self.calls:
                args, kwargs = tree_map(real, (call.args, call.kwargs))
                for node, value in zip(call.results, tree_leaves(call.function(*args, **kwargs)), strict=False):
                    if node is not None:
                        values[node] = value
        return values[self.result]
