"""What a caller can ask of an update."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import index

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.errors import UsageError, name_ranks
from checkpoint_engine.layout.catalogue import Catalogue


@dataclass(frozen=True)
class UpdateOptions:
    """The arguments of `update` that apply to any target."""

    timeout: Timeout = None
    ranks: Iterable[int] | None = None
    only: Iterable[str] | None = None
    verify: bool = False
    strict: bool = False
    check_finite: bool = True

    def checked(self, world_size: int) -> "UpdateOptions":
        """The same options, with `ranks` and `only` as sorted lists. The methods below require this form."""
        try:
            ranks = sorted({index(rank) for rank in (() if self.ranks is None else self.ranks)})
        except TypeError:
            raise UsageError(f"ranks must be a list of integers, not {self.ranks!r}") from None
        if ranks and not 0 <= ranks[0] <= ranks[-1] < world_size:
            raise UsageError(f"ranks={ranks}, but the ranks of this job are 0 to {world_size - 1}")
        if not isinstance(self.only, Iterable | None):
            raise UsageError(f"only must be a list of tensors' names, not a {type(self.only).__name__}")
        only = [self.only] if isinstance(self.only, str) else self.only
        only = None if only is None else sorted(set(only), key=str)
        verify, strict, finite = bool(self.verify), bool(self.strict), bool(self.check_finite)
        ranks_or_all = ranks or range(world_size)
        return replace(self, ranks=ranks_or_all, only=only, verify=verify, strict=strict, check_finite=finite)

    def with_only(self, names_for: Callable[[str], list[str]]) -> "UpdateOptions":
        """A copy in which each name in `only` is replaced by `names_for(name)`."""
        if self.only is None:
            return self
        return replace(self, only=sorted({new for name in self.only for new in names_for(name)}, key=str))

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple(self.ranks or ())

    @property
    def selection(self) -> str:
        """A digest of the names in `only`, or nothing if all tensors are delivered."""
        return "" if self.only is None else wire.digest(ascii(self.only))

    def selected(self, catalogue: Catalogue) -> Ints | None:
        """The numbers of the tensors in `only`. Raises if the checkpoint lacks one."""
        return None if self.only is None else np.sort(catalogue.find(self.only))

    def terms(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            "the target ranks": name_ranks(list(self.targets)),
            "ranks= or only=": wire.digest(ascii((self.targets, self.only)))[:8],
            "verify=": str(self.verify),
            "strict=": str(self.strict),
            "check_finite=": str(self.check_finite),
        }
