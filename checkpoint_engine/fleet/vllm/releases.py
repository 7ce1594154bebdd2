"""Which releases of vLLM can take updates."""

import logging
from functools import cache

from checkpoint_engine.engines.contract import release_numbers
from checkpoint_engine.engines.vllm.contract import NEWEST_TESTED
from checkpoint_engine.fleet.engine import UnfitError

logger = logging.getLogger(__name__)

_OLDEST = (0, 23)


def require_supported(version: str) -> None:
    if release_numbers(version) < _OLDEST:
        raise UnfitError(
            f"it is vLLM {version}, and an update needs {_dotted(_OLDEST)} or later: upgrade vLLM", "release"
        )


@cache
def warn_once_of_untested(version: str) -> None:
    logger.warning(
        "vLLM %s is newer than %s, the last that this package was tested with. Updates use only its public ways to "
        "pause and to load, which are slower. Check its answers after an update, or upgrade this package",
        version,
        _dotted(NEWEST_TESTED),
    )


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
