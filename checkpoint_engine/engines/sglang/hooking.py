"""Wrap SGLang's methods. Its own registry of hooks would import all their modules as soon as plug-ins are loaded.

The hooks run in every SGLang beside which this package is installed, whatever its release. So a module's hooks take
effect together or not at all: if one does not fit, the module's import fails, and SGLang works as it would without.
"""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a hook that is called in place of this method or function, with the original as its first argument."""

    def install(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        _require_fit(hook, original)

        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if hook.__module__ not in sys.modules:  # Python forgets a module whose import has failed.
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)

    return install


def _require_fit(hook: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Raises a `TypeError` unless the hook takes as many arguments as the original."""
    parameters = signature(original).parameters.values()
    by_position = [None for one in parameters if one.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    by_name = {one.name: None for one in parameters if one.kind is Parameter.KEYWORD_ONLY}
    signature(hook).bind(original, *by_position, **by_name)
