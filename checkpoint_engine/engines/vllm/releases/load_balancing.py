"""Expert load balancing moves experts between a model's slots, while its loader fills the slots as at start-up.

So after a layer's experts are loaded, its router is told that they lie as at start-up, and balancing starts anew.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.engines.tracing.trace import CheckedTrace
from checkpoint_engine.engines.vllm.collectives import all_present
from checkpoint_engine.engines.vllm.releases.lifecycle import optional
from checkpoint_engine.errors import UsageError

_STATE = "distributed.eplb.eplb_state"


class Placements:
    """The expert maps that one update must reset. With no load balancing there are none."""

    def __init__(self, runner: Any) -> None:
        self._balancer: Any = getattr(runner, "eplb_state", None)
        self._resets: list[tuple[Any, int, Tensor]] = []  # A model's state, a layer's number, and its start-up map.

    def plan(self, layers: Mapping[str, Module], found: CheckedTrace, is_subset: bool) -> None:
        """Note the layers of a model whose experts are loaded. Raises if their maps cannot be reset."""
        if self._balancer is None:
            return
        loaded = {layers[path] for path in (found.loaded_stacks if found.is_checked else layers)}
        for state, number, experts in self._expert_layers():
            if loaded.isdisjoint(experts.modules()):
                continue
            if is_subset and not found.is_checked:
                raise UsageError("the engine balances its experts, and its loader cannot be traced: send all tensors")
            start, now = _at_start(state.model)[number], state.physical_to_logical_map[number]
            if start.shape != now.shape or bool((now < 0).any()):
                raise UsageError(
                    "the engine has lost workers, so its experts cannot be loaded as at start-up: restart it"
                )
            if self._balancer.is_async and not hasattr(self._balancer, "drain_async"):
                raise UsageError(
                    "this release of vLLM cannot stop moving experts for an update: "
                    "start it with --eplb-config.use_async=false"
                )
            self._resets.append((state, number, start))

    def _expert_layers(self) -> Iterator[tuple[Any, int, Module]]:
        for state in self._balancer.model_states.values():
            for number, layer in enumerate(state.model.moe_layers):
                yield state, number, layer

    def reset(self, waiter: Waiter | None) -> None:
        """Reset the planned maps to their start-up state. This is collective among the workers that share experts."""
        if self._resets and self._balancer.is_async and waiter:
            # A move that is under way has copies of the old weights, and would put those in place later.
            with all_present(optional("distributed", "get_ep_group")().cpu_group, "load balancing", waiter):
                self._balancer.drain_async()
        for state, number, start in self._resets:
            commit = optional(_STATE, "_commit_eplb_maps_for_layer") or type(state)._commit_eplb_maps_for_layer
            commit(state, start, number)


def _at_start(model: Any) -> Tensor:
    """For each layer and slot, the expert that the loader puts there."""
    placed: Tensor | None = getattr(model, "initial_physical_to_logical_map", lambda: None)()
    if placed is not None:
        return placed.to("cpu", torch.int64)
    build = optional(_STATE, "EplbState").build_initial_global_physical_to_logical_map
    row = torch.tensor(build(model.num_routed_experts, model.num_redundant_experts), device="cpu")
    return row.expand(model.num_moe_layers, -1)
