"""What a release's HTTP routes can do, where asking them does not tell."""

import re
from typing import Any

from checkpoint_engine.errors import UsageError

_OLDEST = (0, 10, 2)
_SIZE = re.compile(r"\b(tensor|pipeline|data)_parallel_size=(\d+)")


class Routes:
    """A build from source with no release's number counts as the newest."""

    def __init__(self, version: str) -> None:
        numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
        self._version = version
        self._numbers = numbers if numbers >= (0, 2) else (1,)

    @property
    def can_pause(self) -> bool:
        return self._numbers >= (0, 12)

    def require(self, pause: str, native: bool = False, in_process: bool = False) -> None:
        """Raises unless this release can take an update in this way."""
        needs = [
            (True, _OLDEST, "an update needs"),
            (pause == "abort", (0, 12), "pause='abort' needs"),
            (pause == "keep" and self.can_pause, (0, 16), "pause='keep' needs"),
            (native, (0, 26), "use the worker extension, since the native backend needs"),
            (in_process, (0, 23), "an engine with no URL needs"),
        ]
        for asked, first, text in needs:
            if asked and self._numbers < first:
                raise UsageError(f"it is vLLM {self._version}: {text} {'.'.join(map(str, first))} or later")

    def pause_query(self, mode: str) -> str:
        return f"mode={mode}" if self._numbers >= (0, 16) else f"wait_for_inflight_requests={mode == 'wait'}"


def config_from_text(text: str, extension: str) -> dict[str, Any]:
    """The oldest releases give their configuration as a line of text, which does not name the extension."""
    sizes = {"tensor": 1, "pipeline": 1, "data": 1} | {kind: int(size) for kind, size in _SIZE.findall(text)}
    parallel = {"world_size": sizes["tensor"] * sizes["pipeline"], "data_parallel_size": sizes["data"]}
    return {"parallel_config": {**parallel, "worker_extension_cls": extension}}
