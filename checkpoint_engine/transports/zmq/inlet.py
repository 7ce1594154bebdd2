"""A remote worker's end: it makes the checkpoint readable on its own host, and then loads from there."""

import time
from collections.abc import Callable

import numpy as np

from checkpoint_engine.devices.interface import Device
from checkpoint_engine.transports.base import FETCH_STEP, Description, Inlet, Loaded, Order, RankSession
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.zmq.feeder import Feeder
from checkpoint_engine.transports.zmq.memory import RemoteMemory
from checkpoint_engine.transports.zmq.messages import Fetch, Fetched, Start


class ZmqInlet(Inlet):
    def __init__(self, device: Device) -> None:
        self.memory = RemoteMemory(device)
        self._feeder = Feeder(device)

    @property
    def cached(self) -> list[str]:
        return [f"{key}/pieces" for key in self.memory.layouts.held]

    def describe(self, order: Order) -> Description:
        """The note names the mirror that this worker would use. The frame has a bit for each tensor that it takes."""
        want, count = order.choice.want, len(order.catalogue)
        taken = np.ones(count, bool) if want is None else np.bincount(want.tensor, minlength=count)
        return Description(self.memory.mirror(order.layout_key).model_dump_json(), [np.packbits(taken).tobytes()])

    def prefetch(self, rank: RankSession, order: Order) -> None:
        fetch, (pieces,) = rank.expect(Fetch)
        rank.step = FETCH_STEP
        rank.send(Fetched(network_bytes=self.memory.fetch(order, fetch, pieces, rank).network_bytes))

    def load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        fetch, (pieces,) = rank.expect(Fetch)
        rank.step = FETCH_STEP
        local = self.memory.fetch(order, fetch, pieces, rank)
        rank.step, count, seconds = "open", 0, 0.0
        with self._feeder.feeding(local, order, fetch.verify, rank) as feed:
            rank.send(Fetched(network_bytes=local.network_bytes))
            rank.expect(Start)
            rank.step = "load"

            def timed(bucket: Bucket) -> None:
                nonlocal count, seconds
                rank.progress()
                start = time.perf_counter()
                run(bucket)
                count, seconds = count + 1, seconds + time.perf_counter() - start

            delivered_bytes = feed(timed)
        rank.send(Loaded(buckets=count, delivered_bytes=delivered_bytes, seconds=seconds))

    def after_failure(self) -> None:
        self._feeder.mappings.clear()

    def tend(self) -> None:
        self.memory.sweep()
        self._feeder.mappings.forget_writes()

    def close(self) -> None:
        self._feeder.close()
        self.memory.close()
