"""The worker extension, with a way for tests to see the weights that the kernels use."""

import time
from unittest.mock import patch

import torch

from checkpoint_engine.engines.vllm.models import Models
from checkpoint_engine.engines.vllm.releases.lifecycle import draft_model
from checkpoint_engine.worker import VllmColocateWorkerExtension
from tests.support.tensors import fingerprint


def fingerprints_in_use(model, prefix=""):
    found = {name: tensor for name, tensor in model.named_parameters(prefix) if tensor.numel()}
    for name, layer in model.named_modules(prefix=prefix):
        if "cpu_linear" in vars(layer) and not layer.weight.is_meta:  # Its weight is only to be had by multiplying.
            width = getattr(layer, "input_size_per_partition", getattr(layer, "input_size", 0)) or layer.embedding_dim
            found[name] = layer.quant_method.apply(layer, torch.eye(width, dtype=layer.weight.dtype), None)
    return {name: fingerprint(tensor) for name, tensor in found.items()}


def tensors_in_use(model):
    """Those fingerprints, and the ones of buffers and of tensors that layers keep as plain attributes."""
    found = {
        f"{path}.{name}": fingerprint(value.data.contiguous())
        for path, layer in model.named_modules()
        for name, value in (vars(layer) | layer._buffers).items()
        if isinstance(value, torch.Tensor) and value.numel() and not value.is_meta
    }
    return found | fingerprints_in_use(model)


class Extension(VllmColocateWorkerExtension):
    def checkpoint_engine_start(self, *args):
        self._bucket_bytes, load = [], Models.load
        with patch.object(Models, "load", lambda *given: self._bucket_bytes.append(given[1].nbytes) or load(*given)):
            return super().checkpoint_engine_start(*args)

    def bytes_loaded_at_start(self):
        return sum(self._bucket_bytes)

    def delay_each_step(self, seconds):
        """Makes a request outlast a timeout on any machine."""
        execute = vars(self).setdefault("_undelayed", self.execute_model)
        self.execute_model = lambda *args: time.sleep(seconds) or execute(*args)

    def fingerprints_in_use(self):
        models = {"target": self.get_model(), "draft": draft_model(self.model_runner)}
        return {name: mark for role, m in models.items() if m for name, mark in fingerprints_in_use(m, role).items()}
