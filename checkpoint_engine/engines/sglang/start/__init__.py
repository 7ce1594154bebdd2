"""`--load-format checkpoint_engine`: an SGLang takes its first weights from a running job, or waits for an update."""

from sglang.srt.runtime_context import get_model

from checkpoint_engine.engines.contract import PLUGIN


def is_started_by_us() -> bool:
    """While a draft model is being built, this tells of that model's load format."""
    return bool(get_model().load_format == PLUGIN)
