"""vLLM's loader for `--load-format checkpoint_engine`. Only vLLM's processes import this module.

It builds the model on dummy weights. `start.py` gives the model its real ones after vLLM's warm-up, which can take
minutes: so they are as new as can be, and arrive through the same code as an update's.
"""

from copy import copy
from typing import Any

from torch.nn import Module
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from checkpoint_engine.engines.vllm.model_state import left_empty
from checkpoint_engine.engines.vllm.releases.lifecycle import calling_worker


class ModelLoader(BaseModelLoader):
    """This is not a subclass of vLLM's dummy loader, or some models would leave out parameters that they need."""

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Module, model_config: Any) -> None:
        """A draft model with a checkpoint of its own, as EAGLE has, is read from its files."""
        left_empty[model] = model_config.model == calling_worker().model_config.model
        config = copy(self.load_config)
        config.load_format, config.model_loader_extra_config = "dummy" if left_empty[model] else "auto", {}
        get_model_loader(config).load_weights(model, model_config)
