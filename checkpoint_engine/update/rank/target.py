"""What `publish` and `update` need of their target, which is a `req_func` or a list of engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.update.rank.coordinator import Offer, Workers
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.report import Report


class Target(ABC):
    """The workers of one update. Creating it shares what the ranks must know of each other.

    The methods are collective, and are called in the order given here. No weight changes before `deliver`.
    """

    workers = Workers([], [])  # Those of engines are known only after `open`.

    def meet(self, options: UpdateOptions, is_adapter: bool) -> None:  # noqa: B027
        """Learn who the engines are, without asking them. The options must be the checked ones."""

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
