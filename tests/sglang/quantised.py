"""A quantised model in files, and a server that loads it."""

import json
from contextlib import closing, contextmanager

import pytest
import torch.nn.functional as F
from safetensors.torch import save_file

from checkpoint_engine.errors import CheckpointEngineError
from tests.sglang.kernels import FP8
from tests.sglang.scene import _CHANGES
from tests.sglang.servers import AUTHORISED, Server
from tests.support import tiny

SIZES = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def in_blocks(name, weight, powers_of_two=False):
    blocks = F.pad(weight.float(), (0, 0, 0, -len(weight) % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    values = (blocks * (1 / scales)).to(FP8).view(-1, weight.shape[1])[: len(weight)]
    return {name: values, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def quantised(tensors, quantise):
    parts = (quantise(n, t) if "proj" in n and n.endswith("weight") else {n: t} for n, t in tensors.items())
    return {name: tensor for part in parts for name, tensor in part.items()}


class Model:
    """Its files have `weights`, which are `wide` before quantising. `other` differ from them in every tensor."""

    def __init__(self, launcher, folder, ps, kind, scheme=None, quantise=lambda name, weight: {name: weight}, **sizes):
        self._launcher, self._folder, self._ps = launcher, folder, ps
        written = tiny.write(folder / "model", kind, **_CHANGES.get(kind, {}), **sizes)
        self.wide = {name: tensor.clone() for name, tensor in written.items()}
        self.weights = quantised(self.wide, quantise)
        self.other = quantised({name: tensor.flip(0) * 1.25 for name, tensor in self.wide.items()}, quantise)
        save_file(self.weights, folder / "model" / "model.safetensors")
        if scheme:
            config = folder / "model" / "config.json"
            config.write_text(json.dumps({**json.loads(config.read_text()), "quantization_config": scheme}))

    @contextmanager
    def served(self, gpu, *flags, workers=2):
        flags = ("--tp-size", str(workers), *flags)
        server = Server(self._launcher, self._folder, self._folder / "model", *flags, env={"KERNELS": gpu})
        with closing(server):
            self.server = server.wait()
            yield self.observe()

    def observe(self):
        """The bytes of every tensor in each worker, and what the server answers."""
        response = self.server.http.post("/weights_checker", json={"action": "raw_checksum"}, headers=AUTHORISED)
        assert response.is_success, response.text
        return [rank["checksums"] for rank in response.json()["ranks"]], self.server.answer()

    def publish(self, name, tensors, **options):
        return self._ps.publish(name, tensors, self.server.engine, **options)

    def leave_and_return(self, normal, tensors=None):
        """Publish the other weights, and then its own. Returns the last report."""
        self.publish("other", self.other, strict=True)
        for now, before in zip(self.observe()[0], normal[0], strict=True):
            assert not [name for name in now if name.endswith(("weight", "packed")) and now[name] == before[name]]
        assert self.observe()[1] != normal[1]
        report = self.publish("own", tensors or self.weights, strict=True, verify=True)
        assert self.observe() == normal
        return report

    def refuses(self, tensors, cause, **options):
        before = self.observe()
        with pytest.raises(CheckpointEngineError, match=f"(?s){cause}.*is unchanged, and serves"):
            self.publish("bad", tensors, **options)
        return self.observe() == before
