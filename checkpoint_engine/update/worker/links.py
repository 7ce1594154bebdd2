"""What a remote worker keeps of each trainer between updates, until that trainer has gone."""

import atexit
import gc
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import zmq

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.sockets import KEEP_ALIVE, Dealer
from checkpoint_engine.base.threads import Background, start_loop
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.receiving.own_rank import OwnRank
from checkpoint_engine.transports.zmq.memory import Assembler
from checkpoint_engine.transports.zmq.mirror import Mirror
from checkpoint_engine.update.address import Address

_LOOK_S = 1.0
_CONNECT_MS = 10_000


class Link:
    """One worker's connection to one rank, and all that it has had from there. One thread at a time uses it."""

    def __init__(self, address: Address, device: Device, sibling: "Link | None") -> None:
        self.server, self.device, self._endpoint = address.server, device, address.endpoint
        self.catalogues: Recent[str, Catalogue] = Recent()
        self._mirrors: weakref.WeakValueDictionary[str, Mirror] = (
            sibling._mirrors if sibling else weakref.WeakValueDictionary()
        )
        self.assembler = Assembler(device, self._mirrors)
        self.dealer = self._connect()
        self.lent = self.has_failed = False

    def _connect(self) -> Dealer:
        return Dealer(zmq.Context.instance(), self._endpoint, options={**KEEP_ALIVE, zmq.CONNECT_TIMEOUT: _CONNECT_MS})

    def reconnect(self, linger_ms: int = 0) -> None:
        self.dealer.close(linger_ms)
        self.dealer = self._connect()

    @cached_property
    def own_rank(self) -> OwnRank:
        return OwnRank(self.device)

    def close(self) -> None:
        self.dealer.close()
        if "own_rank" in vars(self):
            self.own_rank.close()
        self.assembler.close()


lock = threading.RLock()
"""While it is held, no link is lent."""
_links: list[Link] = []
_tender: Background[None] | None = None


@contextmanager
def lent(address: Address, device: Device) -> Iterator[Link]:
    """A link to this rank that no other thread is using."""
    global _tender
    with lock:
        siblings = [link for link in _links if link.server == address.server]
        free = (link for link in siblings if not link.lent and link.device.torch_device == device.torch_device)
        if (link := next(free, None)) is None:
            _links.append(link := Link(address, device, next(iter(siblings), None)))
        elif link.dealer.lost:
            link.reconnect()
        link.lent = True
        _tender = _tender or start_loop("tend-links", _tend)
    try:
        yield link
    except BaseException:
        link.has_failed = True
        raise
    finally:
        with lock:
            link.lent = False


def _tend() -> None:
    global _tender
    while True:
        time.sleep(_LOOK_S)
        with lock:
            if _tend_once():
                gc.collect()  # An error's frames hold mappings in cycles, and the next trainer will need that memory.
            if not _links:
                _tender = None
                return


def _tend_once() -> bool:
    """Returns whether it has closed a link on which an update had failed."""
    failed = False
    for link in [link for link in _links if not link.lent]:
        if link.dealer.lost:
            _links.remove(link)
            link.close()
            failed |= link.has_failed
        else:
            link.assembler.sweep()
    return failed


@atexit.register
def _stop_tending() -> None:
    """A thread that is freeing a tensor as the interpreter ends aborts the process."""
    with lock:
        for link in _links:
            link.lent = True


def _after_fork() -> None:
    """A child has no use for its parent's sockets and threads, and must not close them."""
    global lock, _tender
    lock, _tender = threading.RLock(), None
    for link in _links:
        link.lent, link.server = True, ""


os.register_at_fork(after_in_child=_after_fork)
