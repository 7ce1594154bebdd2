"""Which tensors a worker's loader has been given since its last commit. The next update must overwrite them all."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.layout.catalogue import Catalogue


class Written:
    def __init__(self) -> None:
        self._masks: dict[str, tuple[Catalogue, NDArray[np.bool_]]] = {}  # By the catalogue's key.
        self._accepted: Catalogue | None = None  # That of the last commit.
        self._suspects: set[str] = set()

    def add(self, catalogue: Catalogue, tensors: Ints) -> None:
        """Call this before the loader gets the tensors: a loader that raises may have written any of them."""
        if catalogue.key not in self._masks:
            self._masks[catalogue.key] = catalogue, np.zeros(len(catalogue), bool)
        self._masks[catalogue.key][1][tensors] = True

    def loader_raised(self, catalogue: Catalogue, tensors: Ints) -> None:
        """The cause may be a tensor that the model lacks. Any of this bucket's that is new to the loader is suspect."""
        names = {catalogue.names[tensor] for tensor in tensors.tolist()}
        self._suspects |= names.difference(self._accepted.names if self._accepted else ())

    def commit(self) -> None:
        if self._masks:
            self._accepted = next(reversed(self._masks.values()))[0]
        self._masks, self._suspects = {}, set()

    def require_overwritten_by(self, names: Collection[str], excuse_suspects: bool) -> None:
        """Raises unless these names include all that were written.

        A suspect is a new tensor in a bucket on which the loader raised. With `excuse_suspects`, `names` may omit the
        suspects of a top-level module that it omits entirely, such as a value head. If such suspects outnumber `names`,
        they are more likely the model itself, and must be included.
        """
        written = {c.names[tensor] for c, mask in self._masks.values() for tensor in np.flatnonzero(mask).tolist()}
        left, modules = written.difference(names), {name.partition(".")[0] for name in names}
        strays = {name for name in left & self._suspects if name.partition(".")[0] not in modules}
        if left := left - strays if excuse_suspects and len(strays) <= len(names) else left:
            raise MismatchError(
                f"the checkpoint leaves out {name_some(sorted(left))}, which a failed update has written: "
                "send those too, or restart the engine"
            )
