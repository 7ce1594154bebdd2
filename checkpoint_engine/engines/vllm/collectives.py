"""Layers whose processing is a collective, as when workers agree on the scale of a tensor that they quantise.

All workers must process them in one order, whatever their buckets are. And a worker that has entered a collective
cannot be told of a failure, so none enters one until all have come to it.
"""

import json
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from checkpoint_engine.base.deadline import Deadline, Waiter, timed_out
from checkpoint_engine.errors import PeerTimeoutError
from checkpoint_engine.transports.buckets import Bucket

_ONE_EXPERT = re.compile(r"experts\.\d+\.")
_POLL_S = 0.0002


class CollectiveLayers:
    """Holds back the processing of some layers, and runs it in the order of the checkpoint's layers, then the model's.

    Args:
        names: The layers to hold back, in the model's order, each with a name that is the same on all workers.
    """

    def __init__(self, names: Mapping[Module, str]) -> None:
        self.current = 0  # The checkpoint's layer whose tensors are being loaded, by the catalogue's numbers.
        self.waiter: Waiter | None = None
        self._names, self._positions = names, {layer: position for position, layer in enumerate(names)}
        self._held: dict[Module, tuple[int, Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def submit(self, layer: Module, process: Callable[[], None]) -> None:
        if layer in self._names:
            self._held.setdefault(layer, (self.current, process))
        else:
            process()

    def after(self, bucket: Bucket) -> None:
        """Process the held layers that precede this bucket's last layer, since they are complete on all workers.

        Single experts do not count: not all workers get them, so not all would act in the same step.
        """
        catalogue, tensors = bucket.views.catalogue, np.unique(bucket.tensors if self._held else [])
        for tensor in sorted(tensors.tolist(), key=catalogue.layer.item, reverse=True):
            if not _ONE_EXPERT.search(catalogue.names[tensor]):
                self.flush(before=catalogue.layer.item(tensor))
                return

    def flush(self, before: float = float("inf")) -> None:
        due = (layer for layer, (number, _) in self._held.items() if number < before)
        for layer in sorted(due, key=lambda layer: (self._held[layer][0], self._positions[layer])):
            self.run(layer, self._held.pop(layer)[1])

    def run(self, layer: Module, process: Callable[[], None]) -> None:
        with _AllPresent(self._names[layer], self.waiter) if layer in self._names and self.waiter else nullcontext():
            process()


class _AllPresent(TorchFunctionMode):
    """Puts a barrier before each collective. Unlike the collective, the barrier can be abandoned after a failure."""

    def __init__(self, name: str, waiter: Waiter) -> None:
        super().__init__()
        self._name, self._waiter = name, waiter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == dist.all_reduce.__module__ and "group" in (kwargs or ()):
            with all_present(kwargs["group"] or dist.group.WORLD, self._name, self._waiter):
                return func(*args, **kwargs)
        return func(*args, **(kwargs or {}))


@contextmanager
def all_present(group: Any, name: str, waiter: Waiter) -> Iterator[None]:
    """Run the block on all members of a process group, or on none. If the update fails first, raise that failure.

    Waiting workers are listed in the group's store, and the last to arrive empties the list. A worker that gives up
    leaves the list. So the group stays usable, which it would not be after a collective that timed out.
    """
    waiting, own = _SharedSet(group.get_group_store(), f"checkpoint_engine/{name}"), group.rank()
    # The other workers may be held up for a whole timeout, by a frozen replica that they read from.
    deadline = Deadline(2 * waiter.timeout_s)
    try:
        waiting.replace(lambda ranks: set() if len(ranks | {own}) == group.size() else ranks | {own})
        while own in waiting.read()[1]:
            waiter.progress()
            if deadline.expired:
                raise PeerTimeoutError(timed_out(f"the engine's other workers did not reach {name}", deadline.seconds))
            time.sleep(_POLL_S)
    except Exception:
        # The last worker has arrived meanwhile, so the others are entering the block and this one must too.
        if own not in waiting.replace(lambda ranks: ranks - {own}):
            yield
        raise
    yield


class _SharedSet:
    """A set of ranks in one of torch's stores."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key

    def read(self) -> tuple[str, set[int]]:
        text = self._store.compare_set(self._key, "", '["", []]').decode()  # It writes only if there is no value yet.
        return text, set(json.loads(text)[1])

    def replace(self, change: Callable[[set[int]], set[int]]) -> set[int]:
        """Change the set atomically, and return the earlier one.

        A random token tells this write from an equal one by another worker.
        """
        while True:
            text, ranks = self.read()
            new = json.dumps([secrets.token_hex(8), sorted(change(ranks))])
            if self._store.compare_set(self._key, text, new).decode() == new:
                return ranks
