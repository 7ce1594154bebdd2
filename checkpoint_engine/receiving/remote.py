"""A remote worker's side of one pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

from checkpoint_engine import devices
from checkpoint_engine.base.process import host_id
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Contents, Fetch, Fetched, Loaded, Wanted
from checkpoint_engine.update.worker import links
from checkpoint_engine.update.worker.connection import RankConnection
from checkpoint_engine.update.worker.links import Link
from checkpoint_engine.update.worker.receiver import Loader, Offer, consider, finish, reporting


def receive(address: Address, device_index: int | None, loader: Loader) -> str:
    """In a dry run it waits for no other worker, since its engine is serving. Staging goes on in the background."""
    with ExitStack() as session:
        link = session.enter_context(links.lent(address, devices.for_remote_worker(device_index)))
        connection = session.enter_context(_connected(link, address))
        if not connection.rank.has_contents:
            return ""
        connection.step = "open"
        offer = consider(*connection.expect(Contents), address, link.catalogues, loader)
        mirror = link.assembler.mirror(offer.contents.catalogue)
        connection.send(Wanted(needs=offer.choice.needs, mirror=mirror), _taken(offer))
        if offer.contents.stage:
            rest = session.pop_all()
            start_loop("stage", lambda: _stage(link, connection, offer, rest))
        if offer.contents.dry_run:
            return ""
        _load(link, connection, offer, loader)
        return finish(connection, offer, link.device, loader)


@contextmanager
def _connected(link: Link, address: Address) -> Iterator[RankConnection]:
    connection = RankConnection(link.dealer, address)
    cached = [*link.catalogues.held, *(f"{key}/pieces" for key in link.assembler.sources.held)]
    try:
        connection.greet(cached, host_id(), link.device.device_id(0))
        with reporting(connection):
            yield connection
    except BaseException:
        link.reconnect(connection.linger_ms)  # The rank may not know that this worker has given up.
        raise


def _taken(offer: Offer) -> bytes:
    """A bit for each tensor."""
    want, count = offer.choice.want, len(offer.catalogue)
    return np.packbits(np.ones(count, bool) if want is None else np.bincount(want.tensor, minlength=count)).tobytes()


def _fetch(link: Link, connection: RankConnection, offer: Offer) -> tuple[Gathered, Fetched, bool]:
    """The last is whether to verify."""
    fetch, (pieces,) = connection.expect(Fetch)
    connection.step = messages.FETCH_STEP
    return *link.assembler.assemble(offer, fetch, pieces, connection), fetch.verify


def _stage(link: Link, connection: RankConnection, offer: Offer, session: ExitStack) -> None:
    with session:
        fetched = _fetch(link, connection, offer)[1]
        with links.lock:  # The update that follows must find this link free.
            connection.send(fetched)
            session.close()


def _load(link: Link, connection: RankConnection, offer: Offer, loader: Loader) -> None:
    gathered, fetched, verify = _fetch(link, connection, offer)
    connection.step = "open"

    @cache
    def wait_for_the_others() -> None:
        connection.send(fetched)
        connection.expect_signal(messages.LOAD)
        connection.step = "load"

    def run(bucket: Bucket) -> None:
        wait_for_the_others()
        connection.progress()
        connection.state = "partly written"
        offer.written.add(offer.catalogue, bucket.tensors)
        loader.run(bucket)

    own = link.own_rank.load(gathered, offer, verify, run).workers[0]
    wait_for_the_others()
    connection.send(Loaded(buckets=own.buckets, delivered_bytes=own.delivered_bytes, seconds=own.load_seconds))
