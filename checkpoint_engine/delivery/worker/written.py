"""What a worker's loader has been handed, so that a rollback can tell whether it undoes all of it."""

from collections.abc import Iterable

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.update.address import Address


class Written:
    """The tensors of one server's latest update, and of those before it back to the last that was complete."""

    def __init__(self) -> None:
        self.complete = False
        self._update = ""
        self._buckets: list[tuple[Catalogue, Ints]] = []
        self._earlier: set[str] = set()

    @classmethod
    def of(cls, address: Address, rollback: bool) -> "Written":
        """The record for a pass that is starting. A rollback may undo an update that was complete here."""
        written = _records.get(address.server, cls)
        if written._update != address.name:
            written._earlier = set() if written.complete and not rollback else written._names()
            written._update, written._buckets = address.name, []
        written.complete = False
        return written

    def add(self, catalogue: Catalogue, tensors: Ints) -> None:
        """Before the loader gets them: one that raises may have written any."""
        self._buckets.append((catalogue, tensors))

    def require_overwritten_by(self, names: Iterable[str]) -> None:
        if left := sorted(self._earlier.difference(names)):
            raise MismatchError(f"it left out {name_some(left)}, which the failed update has written")

    def _names(self) -> set[str]:
        return self._earlier.union(
            catalogue.names[tensor] for catalogue, tensors in self._buckets for tensor in tensors.tolist()
        )


_records: Recent[str, Written] = Recent(8)
