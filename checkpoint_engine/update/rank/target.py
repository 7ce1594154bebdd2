"""What `publish` and `update` need of their target, which is a `req_func` or a list of engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.update.rank.coordinator import Offer, Workers
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.report import Report


class Target(ABC):
    """The workers of one update. Creating it shares what the ranks must know of each other.

    The methods are collective, and are called in the order given here. No weight changes before `deliver`.
    """

    workers = Workers([], [])  # Those of engines are known only after `open`.

    def meet(self, options: UpdateOptions, is_adapter: bool) -> "Target":
        """Exchange the ranks' lists of engines, without contacting any. `options` must come from `checked`.

        Returns the target to go on with, which is this one unless no rank has passed an engine.
        """
        return self

    @property
    def engines(self) -> Collection[str]:
        """The labels of the engines that `meet` has found."""
        return ()

    def open(self) -> None:  # noqa: B027
        """Wait until the workers are up, and learn what they hold."""

    def survey(self, offer: Offer) -> dict[str, Fp8Format]:
        """The tensors that the workers need in FP8. The offer has a layout, but no bytes yet."""
        return {}

    def check(self, offer: Offer) -> None:  # noqa: B027
        """Raises if the workers would refuse the offer, which has a layout but no bytes yet."""

    @abstractmethod
    def deliver(self, offer: Offer) -> Callable[[], Report]:
        """Give the workers the checkpoint. Returns the function that takes the update's last round."""

    def recover(self, error: BaseException) -> None:  # noqa: B027
        """After the call has failed: bring back the engines that can be, and add to the error where each stands."""


def require_tensors(offer: Offer) -> None:
    manifest = offer.payload.gathered.manifest
    if not len(manifest.layout.catalogue):
        raise MismatchError(
            f"{manifest.name!r} has no tensors, so an engine would take nothing (was a generator used up?)"
        )


class NoWorkers(Target):
    """An empty list of engines on all ranks. The checkpoint is only made ready for the engines that start later."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def check(self, offer: Offer) -> None:
        require_tensors(offer)

    def deliver(self, offer: Offer) -> Callable[[], Report]:
        manifest = offer.payload.gathered.manifest

        def conclude() -> Report:
            self._call.barrier()
            total_bytes = manifest.layout.catalogue.total_bytes
            return Report(manifest.name, offer.label, "none", 0, total_bytes, checkpoint_id=manifest.id)

        return conclude
