"""The plug-in's part in SGLang's model loaders: it notes every model as it is built."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch.nn import Module

from checkpoint_engine.engines.sglang.built import note_built
from checkpoint_engine.engines.sglang.hooking import around


@around(import_module("sglang.srt.model_loader.loader"), "_initialize_model")
def _note(original: Callable[..., Module], *args: Any, **kwargs: Any) -> Module:
    note_built(model := original(*args, **kwargs))
    return model
