"""A paired worker's end: it opens the memory that its rank offers, and takes each bucket once that is filled."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.layout.table import Table
from checkpoint_engine.transports.base import Description, Inlet, Order, RankSession
from checkpoint_engine.transports.buckets import Bucket, Views
from checkpoint_engine.transports.checks import Checks
from checkpoint_engine.transports.mappings import Mappings
from checkpoint_engine.transports.ring.messages import Filled, Open, Opened, Release, Released, Taken


class RingInlet(Inlet):
    """It keeps the tables of buckets that it has been sent, and its mappings of the ranks' host memory."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._views: Recent[str, Views] = Recent()
        self._mappings = Mappings()

    @property
    def cached(self) -> list[str]:
        return list(self._views.held)

    def describe(self, order: Order) -> Description:
        want, _, in_fragments = order.choice
        return Description("", [b"" if want is None else want.encoded, in_fragments])

    def load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        def descriptors(numbers: list[int]) -> list[int]:
            return rank.receive_descriptors(len(numbers), lambda inbox: Opened(lacking=numbers, inbox=inbox))

        catalogue, device = order.catalogue, self._device
        opening, (blob, digests) = rank.expect(Open)
        views = self._views.get(opening.table, lambda: Views(opening.table, catalogue, Table.decode(blob, catalogue)))
        checks = Checks(digests, catalogue, views.table) if opening.verify else None
        with ExitStack() as opened:
            mapped = self._mappings.open({n: h for n, h in opening.memories.items() if not h.on_gpu}, descriptors)
            memories = {number: mapping.lend() for number, mapping in mapped.items()}
            for number, handle in opening.memories.items():
                if handle.on_gpu:
                    memories[number] = opened.enter_context(closing(device.open(handle))).memory
            bucket_at = views.over(memories, device)
            rank.send(Opened())

            buckets = len(views.table.bounds) - 1
            for index in range(buckets):
                if rank.expect(Filled)[0].index != index:
                    raise ProtocolError("the rank sent a bucket out of order")
                rank.step, start = f"bucket {index + 1} of {buckets}", time.perf_counter()
                if checks is not None:
                    checks.verify(index, memories.__getitem__, device)
                run(bucket_at(index))
                rank.send(Taken(start=start, end=time.perf_counter()))

            rank.step = "release"
            rank.expect(Release)
            del bucket_at, memories
        rank.send(Released())

    def after_failure(self) -> None:
        self._mappings.clear()

    def tend(self) -> None:
        self._mappings.forget_writes()

    def close(self) -> None:
        self._mappings.clear()
