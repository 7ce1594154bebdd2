"""What SGLang's own flush of its prefix cache waits for, and the KV cache that it leaves outside the engine."""

from typing import Any

from sglang.srt.managers.scheduler_components.request_list import PD_KINDS, ListKind
from sglang.srt.runtime_context import get_disagg, get_memory

from checkpoint_engine.errors import UsageError

_FROZEN_BY_A_PAUSE = (PD_KINDS - {ListKind.PD_HELD}) | {ListKind.CHUNKED}


def prepare_flush(scheduler: Any) -> None:
    """Do the work that a flush waits for, and that a paused scheduler omits. Raises if the flush needs a step."""
    if scheduler.enable_hierarchical_cache or scheduler.enable_lmcache:
        scheduler.tree_cache.check_hicache_events()
    if not scheduler.pause_state.paused:
        return
    if scheduler.grammar_manager.has_waiting_grammars():
        for request in scheduler.grammar_manager.get_ready_grammar_requests():
            scheduler._add_request_to_queue(request)
    if not scheduler.running_batch.is_empty():
        raise UsageError("it is paused in place, so its requests hold KV cache: pause it with mode 'retract'")
    if any(listed for kind, listed in scheduler.request_lists().items() if kind in _FROZEN_BY_A_PAUSE):
        raise UsageError(
            "its prefix cache cannot be reset while requests are in prefill or on their way to a decode server: hold "
            "new requests back at the router, and pass pause='wait'"
        )


def transfer_kinds() -> list[str]:
    """The name of the backend through which prefill servers send KV cache to decode servers, if this is one."""
    settings = get_disagg()
    return [] if settings.disaggregation_mode == "null" else [settings.disaggregation_transfer_backend]


class Storage:
    """The tier of a scheduler's prefix cache that lies outside the engine. Its keys name no version of the model.

    It is looked up anew for each call, since a server can attach another while it runs.

    Attributes:
        kinds: The names of its stores.
        refusal: Why it would go on answering from the old weights, or nothing.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, cache, memory = scheduler, scheduler.tree_cache, get_memory()
        can_clear: dict[str, bool] = {}
        if scheduler.enable_hicache_storage:
            backend = cache.cache_controller.storage_backend
            can_clear[type(backend).__name__] = _has_own_clear(backend)
        if scheduler.enable_lmcache:
            can_clear["LMCache"] = True
        if memory.enable_flexkv or memory.radix_cache_backend == "flexkv":
            can_clear["FlexKV"] = False
        if (linker := getattr(cache, "linker", None)) is not None:
            can_clear[type(linker.cache_linker).__name__] = False
        self.kinds, self.refusal = list(can_clear), ""
        if stale := [kind for kind, can in can_clear.items() if not can]:
            self.refusal = (
                f"its cache in {stale[0]} cannot be cleared, so it would go on answering from the old weights: start "
                "SGLang without it, or with a HiCache storage backend that has a `clear` method"
            )

    def clear(self) -> None:
        if self.refusal:
            raise UsageError(self.refusal)
        if self.kinds and not self._scheduler.tree_cache.clear_storage_backend():
            raise UsageError(f"it could not clear its cache in {self.kinds[0]}: see its log")


def _has_own_clear(backend: object) -> bool:
    """The base class's `clear` does nothing."""
    return any("clear" in vars(kind) for kind in type(backend).__mro__ if kind.__name__ != "HiCacheStorage")
