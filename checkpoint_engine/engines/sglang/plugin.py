"""The `sglang.srt.plugins` entry point, which runs in every process of SGLang.

It imports nothing of SGLang's, since many of those modules read settings that SGLang has yet to make. Each part of the
plug-in is installed once SGLang has imported the module that the part extends.
"""

import sys

from checkpoint_engine.base.importing import import_after
from checkpoint_engine.engines.contract import release_numbers
from checkpoint_engine.engines.sglang.contract import OLDEST

_PARTS = {  # This package's module, and the one of SGLang's that it follows.
    "route": "entrypoints.http_server",
    "frontend": "managers.tokenizer_manager",
    "scheduler": "managers.scheduler",
    "building": "model_loader.loader",
    "start.format_name": "server_args",
    "start.dummies": "model_executor.model_runner",
    "start.workers": "managers.scheduler",
    "start.gate": "managers.tokenizer_manager",
    "start.server": "entrypoints.http_server",
    "start.engine": "entrypoints.engine",
}


def install() -> None:
    if release_numbers(sys.modules["sglang"].__version__) >= OLDEST:
        for part, trigger in _PARTS.items():
            import_after(f"sglang.srt.{trigger}", f"{__package__}.{part}")
