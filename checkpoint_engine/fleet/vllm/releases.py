"""Which releases of vLLM can take updates."""

from checkpoint_engine.engines.vllm.contract import release_numbers
from checkpoint_engine.errors import UsageError

_OLDEST = (0, 23)


def supported_release(version: str) -> tuple[int, ...]:
    """The numbers of a release, or an error if it is too old."""
    if (numbers := release_numbers(version)) < _OLDEST:
        raise UsageError(f"it is vLLM {version}, and an update needs {'.'.join(map(str, _OLDEST))} or later")
    return numbers
