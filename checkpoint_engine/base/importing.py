"""Import a module of ours when a framework has imported one of its own, and no sooner."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)


def import_after(trigger: str, follower: str) -> None:
    """Import the module `follower` at the end of the import of `trigger`, or now if that has been imported."""
    if trigger in sys.modules:
        _follow(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))


def _follow(follower: str) -> None:
    """A module of ours that does not fit the framework's release must not break programs that never use it."""
    try:
        import_module(follower)
    except Exception:
        logger.warning("%s cannot be imported, so what it registers is not available", follower, exc_info=True)


class _Finder(MetaPathFinder):
    """Leaves the search to the other finders, and extends the loader that they return for the trigger."""

    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger, self._follower = trigger, follower

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._trigger:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # Some loaders serve many modules.
                    _follow(self._follower)

            loader.exec_module = execute_and_follow
        return spec
