"""The worker's side of one pass."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import zmq
from torch.profiler import record_function

from checkpoint_engine import devices
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.delivery import messages
from checkpoint_engine.delivery.address import Address
from checkpoint_engine.delivery.checks import Checks
from checkpoint_engine.delivery.messages import Abort, Ack, Bucket, Contents, Failed, Needs, Open, Wanted
from checkpoint_engine.delivery.worker.cache import ServerCache, cache_of
from checkpoint_engine.delivery.worker.connection import Ended, RankConnection
from checkpoint_engine.delivery.worker.views import Views, Weights
from checkpoint_engine.delivery.worker.written import Written
from checkpoint_engine.errors import CheckpointEngineError, Failure, ProtocolError, explain
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.table import Table
from checkpoint_engine.layout.wants import Want

WORKERS_FAILED = "Some workers failed to update weights"


class Choice(NamedTuple):
    want: Want | None = None  # None for everything.
    needs: Needs = Needs()


class Loader(NamedTuple):
    """What a worker does with an update."""

    choose: Callable[[Catalogue, Ints | None], Choice]  # Given all tensors and, with only=, those selected.
    run: Callable[[Weights, Ints], object]  # Given a bucket, and where each of its regions starts in its tensor.
    post_hook: Callable[[], object] | None
    survey: Callable[[Catalogue, Ints | None], Needs] = lambda catalogue, selected: Needs()  # In place of `choose`.


def receive(
    context: "zmq.Context[zmq.Socket[bytes]] | None", handle: str, device_index: int | None, loader: Loader
) -> str:
    """Returns the version that the worker now holds, or an empty one after a dry run."""
    address = Address.parse(handle)
    with (
        cache_of(address.server) as cache,
        closing(RankConnection(context or zmq.Context.instance(), address)) as connection,
    ):
        cache.rank = connection.greet([*cache.catalogues.held, *cache.views.held]).process
        own_error = None
        try:
            try:
                return _receive(connection, address, cache, device_index, loader)
            except Ended:
                raise
            except BaseException as error:
                connection.send(Failed(failure=Failure.caught(error, connection.rank.rank, "worker", connection.step)))
                if not isinstance(error, Exception):
                    connection.linger()
                    raise
                own_error = error
                connection.await_verdict()
        except Ended as ended:
            abort = ended.abort
        raise _error(abort, own_error)


def _receive(
    connection: RankConnection, address: Address, cache: ServerCache, device_index: int | None, loader: Loader
) -> str:
    connection.step = "open"
    device = devices.for_worker(connection.rank.device_id, device_index)
    contents, (blob, selected) = connection.expect(Contents)
    catalogue = cache.catalogues.get(contents.catalogue, lambda: Catalogue.decode(blob))
    only = np.frombuffer(selected, np.int64) if contents.partial else None
    written = Written() if contents.dry_run else Written.of(address, contents.rollback)
    if contents.rollback:
        names = catalogue.names if only is None else [catalogue.names[tensor] for tensor in only.tolist()]
        written.require_overwritten_by(names)
    want, needs = Choice(None, loader.survey(catalogue, only)) if contents.survey else loader.choose(catalogue, only)
    connection.send(Wanted(needs=needs), b"" if want is None else want.encoded)
    if contents.dry_run:
        connection.expect_signal(messages.DONE)
        return contents.version

    opening, (blob, digests) = connection.expect(Open)
    views = cache.views.get(opening.table, lambda: Views(catalogue, Table.decode(blob, catalogue)))
    checks = Checks(digests, catalogue, views.table) if opening.verify else None
    with ExitStack() as opened:
        mapped = cache.mappings.open(
            {n: h for n, h in opening.memories.items() if not h.on_gpu}, connection.descriptors
        )
        memories = {number: mapping.lend() for number, mapping in mapped.items()}
        for number, handle in opening.memories.items():
            if handle.on_gpu:
                memories[number] = opened.enter_context(closing(device.open(handle))).memory
        weights_of = views.over(memories, device.torch_device)
        connection.send(Ack(hooked=loader.post_hook is not None))

        buckets = len(views.table.bounds) - 1
        for index in range(buckets):
            if connection.expect(Bucket)[0].index != index:
                raise ProtocolError("the rank sent a bucket out of order")
            connection.step, start = f"bucket {index + 1} of {buckets}", time.perf_counter()
            if checks is not None:
                checks.verify(index, memories.__getitem__, device)
            connection.state = "partly written"
            rows = views.table.rows_of(index)
            written.add(catalogue, views.table.tensor[rows])
            with record_function("checkpoint_engine.load"):
                loader.run(weights_of(index), views.table.start[rows])
            device.callers_stream().finish()  # The slot is overwritten as soon as it is acknowledged.
            connection.send(Ack(start=start, end=time.perf_counter()))

        connection.step = "release"
        connection.expect_signal(messages.RELEASE)
        del weights_of, memories
    connection.send(Ack())

    connection.expect_signal(messages.FINISH)
    connection.step, connection.state = "post-hook", "partly written"
    if loader.post_hook is not None:
        loader.post_hook()
        device.callers_stream().finish()
    connection.state, written.complete = "complete", True
    connection.send(Ack(version=contents.version))
    connection.expect_signal(messages.DONE)
    return contents.version


def _error(abort: Abort, own_error: Exception | None) -> CheckpointEngineError:
    error = explain("The update failed", abort.failures, abort.workers)
    error.__cause__ = own_error
    if abort.failures[0].party != "worker":
        return error
    summary = type(error)(WORKERS_FAILED)
    summary.failures, summary.workers, summary.__cause__ = error.failures, error.workers, error
    return summary
