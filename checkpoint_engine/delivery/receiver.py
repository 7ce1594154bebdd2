"""The worker's side of one pass."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import zmq
from torch.profiler import record_function

from checkpoint_engine import devices
from checkpoint_engine.delivery import messages
from checkpoint_engine.delivery.address import Address
from checkpoint_engine.delivery.checks import Checks
from checkpoint_engine.delivery.line import Ended, Line
from checkpoint_engine.delivery.memos import Memo, memo_of
from checkpoint_engine.delivery.messages import Abort, Ack, Bucket, Contents, Failed, Open, Wanted
from checkpoint_engine.delivery.views import Views, Weights
from checkpoint_engine.errors import CheckpointEngineError, Failure, ProtocolError, explain
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.demand import Want
from checkpoint_engine.layout.table import Table
from checkpoint_engine.wire import Ints

WORKERS_FAILED = "Some workers failed to update weights"


class Loader(NamedTuple):
    choose: Callable[[Catalogue, Ints | None], Want | None]  # Given all tensors and, with only=, those selected.
    run: Callable[[Weights], object]
    post_hook: Callable[[], object] | None


def receive(
    context: "zmq.Context[zmq.Socket[bytes]] | None", handle: str, device_index: int | None, loader: Loader
) -> str:
    """Returns the version that the worker now holds."""
    address = Address.parse(handle)
    with memo_of(address.server) as memo, closing(Line(context or zmq.Context.instance(), address)) as line:
        memo.rank = line.greet([*memo.catalogues.held, *memo.views.held]).process
        own_error = None
        try:
            try:
                return _receive(line, memo, device_index, loader)
            except Ended:
                raise
            except BaseException as error:
                line.send(Failed(failure=Failure.caught(error, line.rank.rank, "worker", line.step)))
                if not isinstance(error, Exception):
                    line.linger()
                    raise
                own_error = error
                line.await_verdict()
        except Ended as ended:
            abort = ended.abort
        raise _error(abort, own_error)


def _receive(line: Line, memo: Memo, device_index: int | None, loader: Loader) -> str:
    line.step = "open"
    device = devices.for_worker(line.rank.device_id, device_index)
    contents, (blob, selected) = line.expect(Contents)
    catalogue = memo.catalogues.get(contents.catalogue, lambda: Catalogue.decode(blob))
    want = loader.choose(catalogue, np.frombuffer(selected, np.int64) if contents.partial else None)
    line.send(Wanted(), b"" if want is None else want.encode())

    opening, (blob, digests) = line.expect(Open)
    views = memo.views.get(opening.table, lambda: Views(catalogue, Table.decode(blob, catalogue)))
    checks = Checks(digests, catalogue, views.table) if opening.verify else None
    with ExitStack() as opened:
        mapped = memo.mappings.open({n: h for n, h in opening.memories.items() if not h.on_gpu}, line.descriptors)
        memories = {number: mapping.lend() for number, mapping in mapped.items()}
        for number, handle in opening.memories.items():
            if handle.on_gpu:
                memories[number] = opened.enter_context(closing(device.open(handle))).memory
        weights_of = views.over(memories, device.torch_device)
        line.send(Ack(hooked=loader.post_hook is not None))

        buckets = len(views.table.bounds) - 1
        for index in range(buckets):
            if line.expect(Bucket)[0].index != index:
                raise ProtocolError("the rank sent a bucket out of order")
            line.step, start = f"bucket {index + 1} of {buckets}", time.perf_counter()
            if checks is not None:
                checks.verify(index, memories.__getitem__)
            line.state = "partly written"
            with record_function("checkpoint_engine.load"):
                loader.run(weights_of(index))
            device.callers_stream().finish()  # The slot is overwritten as soon as it is acknowledged.
            line.send(Ack(start=start, end=time.perf_counter()))

        line.step = "release"
        line.expect_signal(messages.RELEASE)
        del weights_of, memories
    line.send(Ack())

    line.expect_signal(messages.FINISH)
    line.step, line.state = "post-hook", "partly written"
    if loader.post_hook is not None:
        loader.post_hook()
        device.callers_stream().finish()
    line.state = "complete"
    line.send(Ack(version=contents.version))
    line.expect_signal(messages.DONE)
    return contents.version


def _error(abort: Abort, own_error: Exception | None) -> CheckpointEngineError:
    error = explain("The update failed", abort.failures, abort.workers)
    error.__cause__ = own_error
    if abort.failures[0].party != "worker":
        return error
    summary = type(error)(WORKERS_FAILED)
    summary.failures, summary.workers, summary.__cause__ = error.failures, error.workers, error
    return summary
