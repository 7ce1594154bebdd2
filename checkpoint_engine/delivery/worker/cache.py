"""What a worker keeps of each server between updates, and the thread that tends it meanwhile."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.threads import Background, start_loop
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Views
from checkpoint_engine.transports.mappings import Mappings

_LOOK_S = 1.0


@dataclass
class ServerCache:
    """The catalogues, tables of buckets and mappings that a worker has had from one rank."""

    rank: Process | None = None
    catalogues: Recent[str, Catalogue] = field(default_factory=Recent)
    views: Recent[str, Views] = field(default_factory=Recent)
    mappings: Mappings = field(default_factory=Mappings)


_caches: Recent[str, ServerCache] = Recent(8)
_used: set[str] = set()  # Since they were last tended.
_changed = threading.Condition()
_tender: Background[None] | None = None


@contextmanager
def cache_of(server: str) -> Iterator[ServerCache]:
    """Held by one call at a time, since a loader's writes show in its mappings. A failure discards it."""
    global _tender
    with _changed:
        cache = _caches.held.pop(server) if server in _caches.held else ServerCache()
    yield cache
    with _changed:
        _caches.get(server, lambda: cache)
        _used.add(server)
        _changed.notify()
        if _tender is None or not _tender.is_alive():
            _tender = start_loop("tend-caches", _tend)


def forget(server: str) -> None:
    with _changed:
        _caches.drop(server)


def _tend() -> None:
    with _changed:
        while True:
            _tend_once()
            _changed.wait(_LOOK_S if _caches.held else None)


def _tend_once() -> None:
    for server, cache in list(_caches.held.items()):
        if cache.rank and cache.rank.dead:  # It could not free its memory, and its successor will need that.
            _caches.drop(server)
        elif server in _used:
            cache.mappings.forget_writes()
    _used.clear()


@atexit.register
def _stop_tending() -> None:
    """A thread that is freeing a tensor as the interpreter ends aborts the process."""
    with _changed:
        _caches.clear()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()  # The tender may have held it, and is not in the child.


os.register_at_fork(after_in_child=_after_fork)
