"""Wrap SGLang's methods. Its own registry of hooks would import all their modules as soon as plug-ins are loaded."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a hook that is called in place of this method or function, with the original as its first argument."""

    def install(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)

    return install
