"""An actor worker's client of one of verl's vLLM servers."""

from typing import Any

from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.vllm.callers import Caller, Step, examine_object
from checkpoint_engine.fleet.vllm.objects import ObjectClient


def engine_of(server: Any) -> Engine:
    """The `AsyncLLM` in a Ray actor of our class `Server`, as a target of `publish`. Waking it is left to verl."""
    return ObjectClient(_ServerCaller(server))


class _ServerCaller(Caller):
    is_async, is_local = True, False

    def __str__(self) -> str:
        return f"<verl's server {self.target._actor_id.hex()}>"

    def examine(self, names: list[str], timeout_s: float) -> tuple[list[str], int]:
        answer = self.target.__ray_call__.remote(lambda server: examine_object(server.engine, names))
        found, replicas = answer.future().result(timeout_s)
        return found, replicas

    def call(self, steps: list[Step], timeout_s: float | None) -> list[Any]:
        return [self.target.call_engine.remote(*step).future().result(timeout_s) for step in steps]
