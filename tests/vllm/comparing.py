"""A worker extension under which quantising a layer is a collective, as it is with one scale for a whole tensor.

The CPU has kernels only for scales in blocks, so the comparison is added to those.
"""

import os
import zlib

import torch

from tests.vllm import inspector


class Extension(inspector.Extension):
    def compare_scales(self):
        from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineLinearMethod as Method
        from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_tp_weight_quant

        def process(method, layer, process=Method.process_weights_after_loading):
            own = torch.tensor([1, -1]) * zlib.crc32(layer.prefix.encode())
            assert torch.equal(amax_for_tp_weight_quant(own.clone(), True), own), "workers compared different layers"
            self.compared.append(layer.prefix)
            process(method, layer)

        self.compared, Method.process_weights_after_loading = [], process

    def layers_compared(self):
        found, self.compared = self.compared, []
        return found

    def use_unequal_buckets(self):
        """A remote worker sizes its own."""
        os.environ["PS_MAX_BUCKET_SIZE_GB"] = ["0.00004", "0.01"][self.rank]
