"""What a worker keeps of each server between updates, and the thread that tends it meanwhile."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from checkpoint_engine.delivery.mappings import Mappings
from checkpoint_engine.delivery.views import Views
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.lru import Recent
from checkpoint_engine.process import Process

_TENDER = "checkpoint-engine-memos"
_LOOK_S = 1.0


@dataclass
class Memo:
    rank: Process | None = None
    catalogues: Recent[str, Catalogue] = field(default_factory=Recent)
    views: Recent[str, Views] = field(default_factory=Recent)
    mappings: Mappings = field(default_factory=Mappings)


_memos: Recent[str, Memo] = Recent(8)
_used: set[str] = set()  # Since they were last tended.
_changed = threading.Condition()


@contextmanager
def memo_of(server: str) -> Iterator[Memo]:
    """Held by one call at a time, since a loader's writes show in its mappings. A failure discards it."""
    with _changed:
        memo = _memos.held.pop(server) if server in _memos.held else Memo()
    yield memo
    with _changed:
        _memos.get(server, lambda: memo)
        _used.add(server)
        _changed.notify()
        if not any(thread.name == _TENDER for thread in threading.enumerate()):
            threading.Thread(target=_tend, name=_TENDER, daemon=True).start()


def _tend() -> None:
    with _changed:
        while True:
            _tend_once()
            _changed.wait(_LOOK_S if _memos.held else None)


def _tend_once() -> None:
    for server, memo in list(_memos.held.items()):
        if memo.rank and memo.rank.dead:  # It could not free its memory, and its successor will need that.
            _memos.drop(server)
        elif server in _used:
            memo.mappings.forget_writes()
    _used.clear()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()  # The tender may have held it, and is not in the child.


os.register_at_fork(after_in_child=_after_fork)
