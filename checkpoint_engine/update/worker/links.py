"""What a worker keeps of each rank between sessions, and the thread that frees it when the rank has gone."""

import atexit
import gc
import logging
import os
import threading
import weakref
from functools import cache

import zmq

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import Process
from checkpoint_engine.base.sockets import KEEP_ALIVE, Dealer
from checkpoint_engine.base.threads import Background, start_loop
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.base import Inlet, Order
from checkpoint_engine.transports.choosing import INLETS
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.record import Record

logger = logging.getLogger(__name__)

_LOOK_S = 1.0
_CONNECT_MS = 10_000
_LAST_WORDS_MS = 1000


class Link:
    """One worker's connection to one rank, and all that it has had from there. One session at a time borrows it.

    The connection stays open between sessions, and so tells the rank that this worker still lives.
    """

    def __init__(self, address: Address, purpose: object, owner: Record | None) -> None:
        self.purpose = purpose
        self.owner = None if owner is None else weakref.ref(owner)
        self.rank: Process | None = None
        self.catalogues: Recent[str, Catalogue] = Recent()
        self.orders: Recent[str, Order] = Recent()  # The worker's latest choice of each layout.
        self.fitting: set[str] = set()  # Those of the layouts that it has loaded, with no parameter left out.
        self.inlets: dict[object, Inlet] = {}
        self.probed: dict[str, bool] = {}  # As in `Called`.
        self.is_lent = self.is_broken = self.has_failed = False
        self.is_outdated = False  # The engine has replaced its weights, and the rank has yet to be shown that.
        self._endpoint = address.endpoint
        self.dealer = self._connect()

    def _connect(self) -> Dealer:
        return Dealer(_context(os.getpid()), self._endpoint, options={**KEEP_ALIVE, zmq.CONNECT_TIMEOUT: _CONNECT_MS})

    def reconnect(self) -> None:
        """A new connection shows the rank that the session on the old one has ended."""
        self.dealer.close(0 if self.dealer.lost else _LAST_WORDS_MS)
        self.dealer = self._connect()

    def renew(self) -> None:
        self.fitting.clear()
        self.reconnect()
        self.is_outdated = False

    def inlet(self, transport: str, device: Device) -> Inlet:
        if (make := INLETS[transport]) not in self.inlets:
            self.inlets[make] = make(device)
        return self.inlets[make]

    @property
    def cached(self) -> list[str]:
        return [*self.catalogues.held, *(key for inlet in self.inlets.values() for key in inlet.cached)]

    @property
    def is_useless(self) -> bool:
        """Whether to close this link.

        A dead rank's memory stays allocated while it is mapped here, and the next trainer will need that memory.
        """
        orphaned = self.owner is not None and self.owner() is None
        return self.is_broken or orphaned or self.dealer.lost or bool(self.rank and self.rank.dead)

    def tend(self) -> None:
        while self.dealer.receive():  # The rank pings now and then, to see whether the connection is open.
            pass
        for inlet in self.inlets.values():
            inlet.tend()

    def close(self) -> None:
        self.dealer.close()
        for inlet in self.inlets.values():
            inlet.close()


@cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Links outlast calls, so they cannot use a context that the caller may terminate."""
    return zmq.Context()


_changed = threading.Condition()
_links: list[Link] = []
_tender: Background[None] | None = None


def borrow(address: Address, device: object, owner: Record | None) -> Link:
    """A link to this rank that no other session is using. Workers that keep no record share theirs."""
    global _tender
    purpose = address.server, address.endpoint, device, owner and owner.worker
    with _changed:
        free = (link for link in _links if link.purpose == purpose and not (link.is_lent or link.is_broken))
        if (link := next(free, None)) is None:
            _links.append(link := Link(address, purpose, owner))
        elif link.dealer.lost:
            link.reconnect()
        link.is_lent = True
        _tender = _tender or start_loop("tend-links", _tend)
    return link


def give_back(link: Link) -> None:
    with _changed:
        link.is_lent = False
        if link.is_outdated:
            link.renew()
        _changed.notify()


def start_afresh(owner: Record) -> None:
    """After an engine's own reload: reconnect a worker's links, so that its trainers examine the engine anew.

    The worker keeps its mappings and tables, which do not depend on its weights.
    """
    with _changed:
        for link in _links:
            if link.owner is not None and link.owner() is owner:
                link.is_outdated = True
                if not link.is_lent:
                    link.renew()


def _tend() -> None:
    global _tender
    with _changed:
        while _links:
            _changed.wait(_LOOK_S)
            if _tend_once():
                gc.collect()  # An error's frames hold mappings in cycles, and the next trainer will need that memory.
        _tender = None


def _tend_once() -> bool:
    """Returns whether it has closed a link on which an update had failed."""
    failed = False
    for link in [link for link in _links if not link.is_lent]:
        try:
            if link.is_useless:
                _links.remove(link)
                failed |= link.has_failed
                link.close()
            else:
                link.tend()
        except Exception:  # The other links still need tending.
            link.is_broken = True
            logger.exception("a worker could not free what it keeps of a rank")
    return failed


@atexit.register
def _stop_tending() -> None:
    """Keep the thread away from all links at exit: freeing a tensor during shutdown would abort the process."""
    with _changed:
        for link in _links:
            link.is_lent = True


def _after_fork() -> None:
    """A child has no use for its parent's sockets and threads, and must not close them."""
    global _changed, _tender
    _changed, _tender = threading.Condition(), None
    for link in _links:
        link.is_lent = True


os.register_at_fork(after_in_child=_after_fork)
