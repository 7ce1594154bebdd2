"""A remote worker's end: it makes the checkpoint readable on its own host, and then loads from there."""

import time
from collections.abc import Callable

import numpy as np

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.transports.base import FETCH_STEP, Description, Inlet, Loaded, Order, RankSession
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.zmq.arrangement import order_key
from checkpoint_engine.transports.zmq.cuts import Cuts
from checkpoint_engine.transports.zmq.feeder import Feeder
from checkpoint_engine.transports.zmq.memory import LocalCopy, RemoteMemory
from checkpoint_engine.transports.zmq.messages import Company, Fetch, Fetched, Introduction, Start


class ZmqInlet(Inlet):
    def __init__(self, device: Device) -> None:
        self._feeder = Feeder(device)
        self.memory = RemoteMemory(device, self._feeder.mappings.clear)
        self._notes: Recent[tuple[str, bytes], str] = Recent()

    @property
    def cached(self) -> list[str]:
        return [f"{key}/pieces" for key in self.memory.layouts.held]

    def describe(self, order: Order) -> Description:
        """The note has the cuts that this worker needs, unless the trainer is known to make them.

        The first frame has a bit for each tensor that it takes, and the second the serial that it has prefetched.
        """
        want, count = order.choice.want, len(order.catalogue)
        taken = np.ones(count, bool) if want is None else np.bincount(want.tensor, minlength=count)
        trainers = self.memory.layouts.held.get(order.layout_key)
        known = trainers.cuts if trainers else Cuts().encoded

        def note() -> str:
            cuts = Cuts.of(want, order.catalogue)
            return "" if Cuts.decode(known).include(cuts) else cuts.encoded.hex()

        frames = [np.packbits(taken).tobytes(), self.memory.fetched_serial(order).to_bytes(8, "little")]
        return Description(self._notes.get((order_key(order), known), note), frames)

    def prefetch(self, rank: RankSession, order: Order) -> None:
        rank.send(Fetched(network_bytes=self._fetch(rank, order)[1].network_bytes))

    def _fetch(self, rank: RankSession, order: Order) -> tuple[Fetch, LocalCopy]:
        fetch, frames = rank.expect(Fetch)
        rank.step = FETCH_STEP

        def meet(introduction: Introduction) -> Company:
            if not fetch.meet:
                return Company()
            rank.send(introduction)
            return rank.expect(Company)[0]

        return fetch, self.memory.fetch(order, fetch, frames, meet, rank)

    def load(self, rank: RankSession, order: Order, run: Callable[[Bucket], None]) -> None:
        fetch, local = self._fetch(rank, order)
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
