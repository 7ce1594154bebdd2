"""The worker extension, with a way for tests to see the weights that the kernels use."""

import torch

from checkpoint_engine.worker import VllmColocateWorkerExtension
from tests.support.tensors import fingerprint


def fingerprints_in_use(model, prefix=""):
    found = {name: tensor for name, tensor in model.named_parameters(prefix) if tensor.numel()}
    for name, layer in model.named_modules(prefix=prefix):
        if hasattr(layer, "cpu_linear"):  # Its weight is only to be had by multiplying.
            width = getattr(layer, "input_size_per_partition", getattr(layer, "input_size", 0)) or layer.embedding_dim
            found[name] = layer.cpu_linear(torch.eye(width, dtype=layer.weight.dtype), layer.weight, None)
    return {name: fingerprint(tensor) for name, tensor in found.items()}


class Extension(VllmColocateWorkerExtension):
    def fingerprints_in_use(self):
        return fingerprints_in_use(self.get_model(), "target") | fingerprints_in_use(self.get_draft_model(), "draft")
