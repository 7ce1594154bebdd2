"""Which of an engine's connectors keep what the old weights computed, and which share it with other engines.

vLLM counts a connector that has no way to reset its cache as one that has been reset. So only those are trusted that
have a method of their own for it, or are known to keep nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from checkpoint_engine.engines.vllm.releases.lifecycle import optional

# How the names of vLLM's classes start. These pass a request's KV cache to another engine, and keep none of it.
_PASSING = ("Nixl", "P2pNccl", "MoRIIO", "MooncakeConnector", "MooncakeBase", "MooncakePull")
# These serve one request's KV cache within the engine, or make one up.
_TRANSIENT = ("HiSparse", "DecodeBench", "ExampleHiddenStates")
# These have a cache in the engine's own host memory.
_OFFLOADING = ("OffloadingConnector", "SimpleCPUOffload")


class Connector(NamedTuple):
    name: str
    goes_stale: bool  # It would still answer from the old weights' cache after a reset.
    is_shared: bool  # Other engines may read what this one has computed.


def connectors_of(vllm_config: Any) -> list[Connector]:
    """The connectors of this process's worker, for the KV cache and for the cache of a multimodal encoder."""
    found = [_kv_connector(connector) for connector in _members(_instance("kv_transfer", "kv_transfer_group"))]
    if (encoder := _instance("ec_transfer", "ec_transfer")) is not None:
        is_called = hasattr(optional("distributed.ec_transfer.ec_connector.base", "ECConnectorBase"), "reset")
        resets = is_called and _definer(encoder, "reset") != "ECConnectorBase"
        found.append(Connector(type(encoder).__name__, goes_stale=not resets, is_shared=True))
    configured = getattr(getattr(vllm_config, "kv_transfer_config", None), "kv_connector", None)
    return [Connector(configured, goes_stale=True, is_shared=True)] if configured and not found else found


def _instance(package: str, noun: str) -> Any:
    exists, get = (optional(f"distributed.{package}", f"{verb}_{noun}") for verb in ("has", "get"))
    return get() if exists and get and exists() else None


def _members(connector: Any) -> Iterator[Any]:
    """The connector itself, or those that a `MultiConnector` combines."""
    if _is_a(connector, ("MultiConnector",)) and hasattr(connector, "_connectors"):
        for member in connector._connectors:
            yield from _members(member)
    elif connector is not None:
        yield connector


def _kv_connector(connector: Any) -> Connector:
    options = getattr(getattr(connector, "_kv_transfer_config", None), "kv_connector_extra_config", None) or {}
    # `OffloadingConnector` resets its host memory, but leaves files and remote stores as they are.
    spec = options.get("spec_name", "CPUOffloadingSpec")
    has_storage = spec not in ("CPUOffloadingSpec", "TieringOffloadingSpec") or bool(options.get("secondary_tiers"))
    ineffective = ["KVConnectorBase_V1", "MultiConnector", *["OffloadingConnector"] * has_storage]
    resets = _definer(connector, "reset_cache") not in (None, *ineffective)
    return Connector(
        type(connector).__name__,
        goes_stale=not (resets or _is_a(connector, _PASSING + _TRANSIENT)),
        is_shared=has_storage or not _is_a(connector, _TRANSIENT + _OFFLOADING),
    )


def _is_a(connector: Any, prefixes: tuple[str, ...]) -> bool:
    stock = (kind for kind in type(connector).__mro__ if kind.__module__.startswith("vllm."))
    return any(kind.__name__.startswith(prefixes) for kind in stock)


def _definer(connector: Any, method: str) -> str | None:
    """The name of the class from which the connector has this method."""
    return next((kind.__name__ for kind in type(connector).__mro__ if method in vars(kind)), None)
