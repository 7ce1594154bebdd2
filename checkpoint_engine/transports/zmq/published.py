"""A running job's checkpoint, read from its metas alone by a worker that has no session with it."""

import threading
from collections.abc import Callable
from contextlib import closing

import numpy as np

from checkpoint_engine.base.deadline import Waiter
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.layout.boxes import Boxes, row_major
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.replication.client import SourceClient
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.transports.zmq.arrangement import TrainerLayout
from checkpoint_engine.transports.zmq.connections import Connections
from checkpoint_engine.transports.zmq.cuts import Cuts
from checkpoint_engine.transports.zmq.download import Download
from checkpoint_engine.transports.zmq.feeder import Feeder
from checkpoint_engine.transports.zmq.memory import LocalCopy
from checkpoint_engine.transports.zmq.mirror import Mirror
from checkpoint_engine.transports.zmq.segments import OpenSegments


class Published:
    """A checkpoint that is leased on every rank that holds a part, so that the job may go on to later versions.

    The constructor raises `ProtocolError` if the job no longer holds the version that the metas name. The leases last
    until `close`.
    """

    def __init__(self, metas: Metas, device: Device, waiter: Waiter) -> None:
        self._metas, self._device, self._waiter = metas, device, waiter
        self._source = SourceClient(waiter, metas)
        try:
            self._source.hold(metas.owners)
            blocks = self._source.describe(metas.owners[0])
        except BaseException:
            self._source.close()
            raise
        self.catalogue = blocks.catalogue
        nowhere, stride = np.zeros_like(blocks.tensor), row_major(blocks.size, self.catalogue.itemsize[blocks.tensor])
        pieces = Boxes(blocks.tensor, blocks.owner, nowhere, nowhere, blocks.start, blocks.size, stride)
        self._layout = Layout(metas.layout, self.catalogue, pieces, pieces.take(slice(0)), np.zeros((0, 2), np.int64))
        self._closed = threading.Event()
        self._renewing = start_loop("renew-leases", self._renew)

    def load(self, choice: Choice, run: Callable[[Bucket], None]) -> None:
        """Fetch the choice's slices, and call `run` with each bucket, whose memory is reused once that returns."""
        order = Order(self._layout.key, self.catalogue, None, choice)
        arrangement = TrainerLayout(self._layout).arrange(order, (), Cuts.of(choice.want, self.catalogue).encoded)
        with closing(OpenSegments(self._device)) as opened, closing(Feeder(self._device)) as feeder:
            segments = []
            if requests := arrangement.requests:
                mirror = Mirror(requests.cells)
                with closing(Connections()) as connections:
                    Download(self._metas, 1, connections, lease=self._source.lease).run(mirror, requests, self._waiter)
                segments.append(opened.keep(mirror.fd, mirror.handle, mirror.memory, lambda: True))
            local = LocalCopy.pinned(arrangement, segments, 0, self._device, self._waiter)
            with feeder.feeding(local, order, False, self._waiter) as feed:
                feed(run)

    def _renew(self) -> None:
        while not self._closed.wait(min(1.0, Settings.read().lease_seconds / 4)):
            self._source.renew()

    def close(self) -> None:
        self._closed.set()
        self._renewing.join()
        self._source.close()
