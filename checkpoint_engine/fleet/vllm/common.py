"""What the clients of a vLLM server and of a vLLM object have in common."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL, OTHER_RELEASE, release_numbers
from checkpoint_engine.engines.vllm.contract import NEWEST_TESTED, Description
from checkpoint_engine.errors import UsageError, name_some
from checkpoint_engine.fleet.engine import Status, UnfitError
from checkpoint_engine.fleet.vllm.releases import require_supported, warn_once_of_untested

PAUSES_IN_CORE = "the plug-in pauses it"
UNTESTED = "its release is newer than any that was tested"


def replicas_served(parallel: Mapping[str, Any]) -> int:
    """How many data-parallel replicas an engine serves, from the fields of vLLM's `ParallelConfig`.

    Behind a load balancer, an engine serves only the replicas on its host.
    """
    shared = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
    return int(parallel["data_parallel_size_local" if shared else "data_parallel_size"])


def descriptions(results: list[Any]) -> list[Description]:
    """Parse what the workers' method `checkpoint_engine_describe` has returned."""
    try:
        return [Description.model_validate(result) for result in results or [None]]
    except ValidationError:
        raise UnfitError(OTHER_RELEASE, "plug-in") from None


def identity_of(described: list[Description]) -> str:
    return described[0].holding.worker


def status_of(
    described: list[Description], workers: int, paused: bool, features: list[str], version: str = ""
) -> Status:
    """Of data-parallel replicas, only the first is `described`. `version` is what vLLM itself reports.

    Raises if no update would leave the engine answering as the trainer's model.
    """
    first = described[0]
    require_supported(first.release)
    if stale := first.stale_connectors:
        raise UsageError(
            f"the cache of its connector {name_some(stale)} cannot be reset, so it would go on answering from the old "
            "weights: start vLLM without that connector, or with one that empties its store in `reset_cache` (in "
            "`reset` for an encoder's cache, from vLLM 0.35 on), such as a subclass of your own"
        )
    if is_untested := release_numbers(first.release) > NEWEST_TESTED:
        warn_once_of_untested(first.release)
    is_whole = all(worker.holding.is_whole for worker in described)
    return Status(
        workers=workers,
        device_ids=[worker.device_id for worker in described if worker.device_id],
        version=(version or first.holding.label or INITIAL) if is_whole else INCOMPLETE,
        paused=paused,
        is_empty=any(worker.is_empty for worker in described),
        release=first.release,
        build=first.build,
        identity=identity_of(described),
        worker_ids=[worker.holding.worker for worker in described],
        features=features + [PAUSES_IN_CORE] * first.pauses_in_core + [UNTESTED] * is_untested,
        quantised=first.quantised,
        lockstep=first.lockstep if first.lockstep and first.lockstep.workers > workers else None,
        shared_caches=first.shared_connectors,
    )
