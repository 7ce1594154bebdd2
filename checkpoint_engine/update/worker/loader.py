"""What a worker gives to its session: the code that chooses from a checkpoint and loads it."""

from collections.abc import Callable
from typing import NamedTuple

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice, Needs


class Loader(NamedTuple):
    """`choose` and `survey` are given all tensors, and the numbers of those in `only=` if there is one."""

    choose: Callable[[Catalogue, Ints | None], Choice]  # It raises, with nothing written, unless the checkpoint fits.
    run: Callable[[Bucket], object]
    post_hook: Callable[[], object] | None
    survey: Callable[[Catalogue, Ints | None], Needs] = lambda catalogue, selected: Needs()


NO_LOADER = Loader(lambda catalogue, selected: Choice(), lambda bucket: None, None)
"""A loader that accepts all tensors and ignores them, for calls that only open a session."""
