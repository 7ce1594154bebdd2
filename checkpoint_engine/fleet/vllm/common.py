"""What the clients of a vLLM server and of a vLLM object have in common."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import ValidationError

from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL
from checkpoint_engine.engines.vllm.contract import Description
from checkpoint_engine.errors import UsageError
from checkpoint_engine.fleet.engine import Status

Pause = Literal["wait", "keep", "abort"]


def checked_pause(pause: Pause) -> Pause:
    if pause not in get_args(Pause):
        raise UsageError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
    return pause


def replicas_served(parallel: Mapping[str, Any]) -> int:
    """From the fields of vLLM's `ParallelConfig`. Behind a load balancer, an engine serves only its host's."""
    shared = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
    return int(parallel["data_parallel_size_local" if shared else "data_parallel_size"])


def descriptions(results: list[Any]) -> list[Description]:
    """From what the workers' method `checkpoint_engine_describe` has returned."""
    try:
        return [Description.model_validate(result) for result in results or [None]]
    except ValidationError:
        raise UsageError("its workers run another release of this package: install the same one everywhere") from None


def identity_of(described: list[Description]) -> str:
    return described[0].holding.worker


def status_of(
    described: list[Description], workers: int, paused: bool, features: list[str], version: str = ""
) -> Status:
    """Of data-parallel replicas, only the first is `described`. `version` is what vLLM itself reports."""
    is_whole = all(worker.holding.is_whole for worker in described)
    return Status(
        workers=workers,
        device_ids=[worker.device_id for worker in described if worker.device_id],
        version=(version or described[0].holding.label or INITIAL) if is_whole else INCOMPLETE,
        paused=paused,
        identity=identity_of(described),
        worker_ids=[worker.holding.worker for worker in described],
        features=features,
        calls_while_serving=True,
        can_be_remote=True,
        quantised=described[0].quantised,
    )
