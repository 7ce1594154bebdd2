"""The tier of SGLang's prefix cache that lies outside the engine. Its keys name the model, but no version of it."""

from typing import Any

from sglang.srt.runtime_context import get_memory

from checkpoint_engine.errors import UsageError


class Storage:
    """One scheduler's storage as it is now, since a server can attach another while it runs.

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

    def settle(self) -> None:
        """Take note of the transfers that have ended. A paused scheduler does not, and so could never flush."""
        if self._scheduler.enable_hierarchical_cache or self._scheduler.enable_lmcache:
            self._scheduler.tree_cache.check_hicache_events()

    def clear(self) -> None:
        if self.refusal:
            raise UsageError(self.refusal)
        if self.kinds and not self._scheduler.tree_cache.clear_storage_backend():
            raise UsageError(f"it could not clear its cache in {self.kinds[0]}: see its log")


def _has_own_clear(backend: object) -> bool:
    """The base class's `clear` does nothing."""
    return any("clear" in vars(kind) for kind in type(backend).__mro__ if kind.__name__ != "HiCacheStorage")
