"""The worker's side of one pass."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import numpy as np
import zmq
from torch.profiler import record_function

from checkpoint_engine import devices
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.sockets import Dealer
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery.worker.cache import ServerCache, cache_of
from checkpoint_engine.delivery.worker.written import Written
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import CheckpointEngineError, Failure, ProtocolError, explain
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.table import Table
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.buckets import Bucket, Views
from checkpoint_engine.transports.checks import Checks
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Abort, Ack, Contents, Failed, Needs, Open, Wanted
from checkpoint_engine.update.worker.connection import Ended, RankConnection

WORKERS_FAILED = "Some workers failed to update weights"


class Choice(NamedTuple):
    want: Want | None = None  # None for everything.
    needs: Needs = Needs()
    in_fragments: bytes = b""  # A `fragment_mask`. Without one, every region is assembled.


class Loader(NamedTuple):
    """What a worker does with an update."""

    choose: Callable[[Catalogue, Ints | None], Choice]  # Given all tensors and, with only=, those selected.
    run: Callable[[Bucket], object]
    post_hook: Callable[[], object] | None
    survey: Callable[[Catalogue, Ints | None], Needs] = lambda catalogue, selected: Needs()  # In place of `choose`.


class Offer(NamedTuple):
    """What a rank has to give in one pass, and what the worker chose of it."""

    contents: Contents
    catalogue: Catalogue
    only: Ints | None
    choice: Choice
    written: Written


def receive(
    context: "zmq.Context[zmq.Socket[bytes]] | None", address: Address, device_index: int | None, loader: Loader
) -> str:
    """From a rank on this worker's device. Returns the version that it now holds, or an empty one after a dry run."""
    with cache_of(address.server) as cache:
        dealer = Dealer(context or zmq.Context.instance(), address.endpoint)
        connection = RankConnection(dealer, address)
        try:
            cache.rank = connection.greet([*cache.catalogues.held, *cache.views.held]).process
            with reporting(connection):
                return _receive(connection, address, cache, device_index, loader)
        finally:
            dealer.close(connection.linger_ms)


@contextmanager
def reporting(connection: RankConnection) -> Iterator[None]:
    """Tell the rank of an error in the block. Whoever failed, raise what all ranks have then agreed on."""
    own_error = None
    try:
        try:
            yield
            return
        except Ended:
            raise
        except BaseException as error:
            connection.send(Failed(failure=Failure.caught(error, connection.rank.rank, "worker", connection.step)))
            if not isinstance(error, Exception):
                connection.linger_ms = 1000
                raise
            own_error = error
            connection.await_verdict()
    except Ended as ended:
        abort = ended.abort
    error_for_all = _error(abort, own_error)
    raise error_for_all from error_for_all.__cause__


def consider(
    contents: Contents, frames: list[bytes], address: Address, catalogues: Recent[str, Catalogue], loader: Loader
) -> Offer:
    """Let the loader choose."""
    blob, selected = frames
    catalogue = catalogues.get(contents.catalogue, lambda: Catalogue.decode(blob))
    only = np.frombuffer(selected, np.int64) if contents.partial else None
    written = Written() if contents.dry_run else Written.of(address, contents.rollback)
    if contents.rollback:
        names = catalogue.names if only is None else [catalogue.names[tensor] for tensor in only.tolist()]
        written.require_overwritten_by(names)
    choice = Choice(None, loader.survey(catalogue, only)) if contents.survey else loader.choose(catalogue, only)
    return Offer(contents, catalogue, only, choice, written)


def finish(connection: RankConnection, offer: Offer, device: Device, loader: Loader) -> str:
    """Run the post-hook when the rank says so, and wait for the end of the pass."""
    connection.expect_signal(messages.FINISH)
    connection.step, connection.state = "post-hook", "partly written"
    if loader.post_hook is not None:
        loader.post_hook()
        device.callers_stream().finish()
    connection.state, offer.written.complete = "complete", True
    connection.send(Ack(version=offer.contents.version))
    connection.expect_signal(messages.DONE)
    return offer.contents.version


def _receive(
    connection: RankConnection, address: Address, cache: ServerCache, device_index: int | None, loader: Loader
) -> str:
    connection.step = "open"
    device = devices.for_worker(connection.rank.device_id, device_index)
    offer = consider(*connection.expect(Contents), address, cache.catalogues, loader)
    contents, catalogue, _, (want, needs, in_fragments), written = offer
    connection.send(Wanted(needs=needs), b"" if want is None else want.encoded, in_fragments)
    if contents.dry_run:
        connection.expect_signal(messages.DONE)
        return ""

    opening, (blob, digests) = connection.expect(Open)
    views = cache.views.get(opening.table, lambda: Views(opening.table, catalogue, Table.decode(blob, catalogue)))
    checks = Checks(digests, catalogue, views.table) if opening.verify else None
    with ExitStack() as opened:
        mapped = cache.mappings.open(
            {n: h for n, h in opening.memories.items() if not h.on_gpu}, connection.descriptors
        )
        memories = {number: mapping.lend() for number, mapping in mapped.items()}
        for number, handle in opening.memories.items():
            if handle.on_gpu:
                memories[number] = opened.enter_context(closing(device.open(handle))).memory
        bucket_at = views.over(memories, device)
        connection.send(Ack(hooked=loader.post_hook is not None))

        buckets = len(views.table.bounds) - 1
        for index in range(buckets):
            if connection.expect(messages.Bucket)[0].index != index:
                raise ProtocolError("the rank sent a bucket out of order")
            connection.step, start = f"bucket {index + 1} of {buckets}", time.perf_counter()
            if checks is not None:
                checks.verify(index, memories.__getitem__, device)
            connection.state = "partly written"
            written.add(catalogue, bucket_at(index).tensors)
            with record_function("checkpoint_engine.load"):
                loader.run(bucket_at(index))
            device.callers_stream().finish()  # The slot is overwritten as soon as it is acknowledged.
            connection.send(Ack(start=start, end=time.perf_counter()))

        connection.step = "release"
        connection.expect_signal(messages.RELEASE)
        del bucket_at, memories
    connection.send(Ack())
    return finish(connection, offer, device, loader)


def _error(abort: Abort, own_error: Exception | None) -> CheckpointEngineError:
    error = explain("The update failed", abort.failures, abort.workers)
    error.__cause__ = own_error
    if abort.failures[0].party != "worker":
        return error
    summary = type(error)(WORKERS_FAILED)
    summary.failures, summary.workers, summary.__cause__ = error.failures, error.workers, error
    return summary
