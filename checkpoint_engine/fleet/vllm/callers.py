"""Call the methods of an `LLM`, an `AsyncLLM` or a Ray actor from a thread of ours. Neither package is imported."""

import asyncio
import inspect
import os
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

import torch

from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.event_loops import running_loop
from checkpoint_engine.fleet.vllm.common import replicas_served

Step = tuple[str, dict[str, Any]]
"""A method's name, and its arguments."""


class Caller(ABC):
    """One object that has vLLM's methods."""

    is_async: bool  # Its methods are those of `AsyncLLM`, and not those of `LLM`.
    is_local = True

    def __init__(self, target: Any) -> None:
        self.target = target

    def __str__(self) -> str:
        return f"<{type(self.target).__name__} {id(self.target):x} in process {os.getpid()}>"

    def check_thread(self, background: bool) -> None:  # noqa: B027
        """As `Engine.check_thread`."""

    def examine(self, names: list[str], timeout_s: float) -> tuple[list[str], int]:
        """Those of these methods that it has, and how many data-parallel replicas it serves."""
        return examine_object(self.target, names)

    @abstractmethod
    def call(self, steps: list[Step], timeout_s: float | None) -> list[Any]:
        """Call each step's method in order, and return their results."""


class _Llm(Caller):
    is_async = False

    def check_thread(self, background: bool) -> None:
        if background:
            raise UsageError("an LLM cannot be called from two threads: use publish, or an AsyncLLM or a Ray actor")

    def call(self, steps: list[Step], timeout_s: float | None) -> list[Any]:
        executor = getattr(getattr(self.target, "llm_engine", None), "model_executor", None)
        device = getattr(getattr(executor, "driver_worker", None), "device", None)
        if device is None or device.type != "cuda":
            return _run(self.target, steps)
        # Its worker is in this process, and this thread has neither the worker's device nor its stream.
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            try:
                return _run(self.target, steps)
            finally:
                torch.cuda.synchronize()


class _AsyncLlm(Caller):
    is_async = True

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        task = getattr(target, "output_handler", None)
        if (loop := task.get_loop() if task else running_loop()) is None:
            raise UsageError("create VllmEngine(async_llm) within the event loop in which that AsyncLLM is used")
        self._loop = loop

    def check_thread(self, background: bool) -> None:
        if not background and running_loop() is self._loop:
            raise UsageError("this would block the AsyncLLM's event loop: await asyncio.to_thread(ps.publish, ...)")

    def call(self, steps: list[Step], timeout_s: float | None) -> list[Any]:
        async def run() -> list[Any]:
            return [await getattr(self.target, name)(**arguments) for name, arguments in steps]

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result(timeout_s)
        finally:
            future.cancel()  # Or a step that is left could pause the engine after it has been resumed.


class _Actor(Caller):
    """A Ray actor. If it has the methods of `LLM`, all steps run in one task, so that no request comes between them."""

    is_local = False

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.is_async = hasattr(target, "pause_generation")

    def __str__(self) -> str:
        return f"<Ray actor {self.target._actor_id.hex()}>"

    def examine(self, names: list[str], timeout_s: float) -> tuple[list[str], int]:
        found, replicas = _get(self.target.__ray_call__.remote(examine_object, names), timeout_s)
        return [name for name in found if hasattr(self.target, name) or not self.is_async], replicas

    def call(self, steps: list[Step], timeout_s: float | None) -> list[Any]:
        if self.is_async:
            return [_get(getattr(self.target, name).remote(**arguments), timeout_s) for name, arguments in steps]
        return list(_get(self.target.__ray_call__.remote(_run, steps), timeout_s))


def caller_for(target: Any) -> Caller:
    if isinstance(target, Caller):
        return target
    if hasattr(target.collective_rpc, "remote"):
        return _Actor(target)
    return _AsyncLlm(target) if inspect.iscoroutinefunction(target.collective_rpc) else _Llm(target)


def _method(target: Any, name: str) -> Any:
    """The target's method of this name, or None. An `LLM` has some methods only on its `LLMEngine`."""
    return getattr(target, name, None) or getattr(getattr(target, "llm_engine", None), name, None)


def examine_object(target: Any, names: list[str]) -> tuple[list[str], int]:
    """Return which of these methods the target has, and how many data-parallel replicas it serves.

    Only an `AsyncLLM` has replicas, and an actor may be one or hold one in an attribute. Workers cannot be asked,
    since each replica of a dense model is configured as if it were alone.
    """
    engines = [one for one in (target, *vars(target).values()) if hasattr(type(one), "pause_generation")]
    configs = [config for engine in engines if (config := getattr(engine, "vllm_config", None))]
    replicas = replicas_served(vars(configs[0].parallel_config)) if configs else 1
    return [name for name in names if _method(target, name)], replicas


def _run(target: Any, steps: list[Step]) -> list[Any]:
    if inspect.iscoroutinefunction(target.collective_rpc):
        raise UsageError("it lacks the method pause_generation, which an update needs")
    return [_method(target, name)(**arguments) for name, arguments in steps]


def _get(reference: Any, timeout_s: float | None) -> Any:
    future: Future[Any] = reference.future()
    return future.result(timeout_s)
