"""A small LRU cache. Its keys are public, so that a process can tell its peers what it has cached."""

from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    def __init__(self, most: int = 4, dropped: Callable[[V], object] = lambda value: None) -> None:
        self._most = most
        self._dropped = dropped
        self.held: dict[K, V] = {}

    def get(self, key: K, make: Callable[[], V]) -> V:
        value = self.held[key] = self.held.pop(key) if key in self.held else make()
        while len(self.held) > self._most:
            self.drop(next(iter(self.held)))
        return value

    def put(self, key: K, value: V) -> None:
        self.drop(key)
        self.get(key, lambda: value)

    def drop(self, key: K) -> None:
        if key in self.held:
            self._dropped(self.held.pop(key))

    def clear(self) -> None:
        for key in list(self.held):
            self.drop(key)
