"""The last stretch of a remote worker's update: a rank alone, in the worker's own process, runs the usual pipeline."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from typing import Any

from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.delivery.rank.update import deliver
from checkpoint_engine.delivery.worker import cache
from checkpoint_engine.devices.interface import NEVER, Device
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Needs
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import Report
from checkpoint_engine.update.req_func import Paths
from checkpoint_engine.update.worker.receiver import Loader, Offer, receive


class OwnRank:
    """It has no timeouts: its loader may wait for other workers, and the trainer's rank keeps watch."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._cleanup = ExitStack()
        cluster = Cluster(device, 0, 1, ("127.0.0.1", 0), NEVER.total_seconds())
        self._resources = self._cleanup.enter_context(closing(Resources(cluster, device, None)))
        self._cleanup.callback(cluster.close)
        self._cleanup.callback(cache.forget, self._resources.server_id)

    def load(self, gathered: Gathered, offer: Offer, verify: bool, run: Callable[[Bucket], None]) -> Report:
        """Call `run` with each bucket, on this thread. By its first call the ring is open. Its errors pass through."""
        names, handle, over = offer.catalogue.names, Future[str](), Future[None]()
        only = None if offer.only is None else [names[tensor] for tensor in offer.only.tolist()]
        choice = offer.choice._replace(needs=Needs(holds_layers=offer.choice.needs.holds_layers))
        raised: list[BaseException] = []

        def req_func(paths: Paths) -> None:
            handle.set_result(paths[0][1])
            over.result()

        def watched(bucket: Bucket) -> None:
            try:
                run(bucket)
            except BaseException as error:
                raised.append(error)
                raise

        options = UpdateOptions(NEVER, only=only, verify=verify)
        rank = Background("own-rank", lambda: deliver(self._resources, lambda: gathered, req_func, options)).future
        either: list[Future[Any]] = [handle, rank]
        try:
            wait(either, return_when=FIRST_COMPLETED)
            if handle.done():
                address, index = Address.parse(handle.result()), self._device.torch_device.index
                receive(None, address, index, Loader(lambda *_: choice, watched, None))
        except BaseException as error:
            over.set_exception(error)
            wait([rank])
            cause = rank.exception() if isinstance(error, CheckpointEngineError) else error
            raised.append(cause.failures[0].as_error() if isinstance(cause, CheckpointEngineError) else error)
        else:
            over.set_result(None)
            return rank.result().report
        raise raised.pop(0)

    def close(self) -> None:
        self._cleanup.close()
