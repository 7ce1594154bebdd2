"""Make SGLang accept the load format's name."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_load_format_choices
from sglang.srt.configs.load_config import LoadConfig

from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.engines.sglang.hooking import around

add_load_format_choices([PLUGIN])


@around(LoadConfig, "_verify_load_format")
def _read_files_as_usual(original: Callable[[Any], None], config: Any) -> None:
    """Files that SGLang is asked to read after its start, such as an adapter's, are read in the default format."""
    if config.load_format == PLUGIN:
        config.load_format = "auto"
    original(config)
