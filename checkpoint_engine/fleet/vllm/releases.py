"""Which releases of vLLM can take updates."""

import re

from checkpoint_engine.errors import UsageError

_OLDEST = (0, 23)


def supported_release(version: str) -> tuple[int, ...]:
    """The numbers of a release, or an error if it is too old. A build from source counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if (0, 2) <= numbers < _OLDEST:
        raise UsageError(f"it is vLLM {version}, and an update needs {'.'.join(map(str, _OLDEST))} or later")
    return numbers if numbers >= _OLDEST else (1,)
