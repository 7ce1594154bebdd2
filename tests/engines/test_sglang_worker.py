"""When a worker that SGLang's hook calls takes slices, with loaders of kinds that tests/sglang cannot start."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine import errors, update_weights_from_ipc

TENSORS = {"proj.weight": torch.arange(32.0).view(8, 4), "norm.weight": torch.arange(4.0)}
WHOLE, SLICED = 36 * 4, 20 * 4


class Model(torch.nn.Module):
    """The second of two tensor-parallel workers."""

    def __init__(self):
        super().__init__()
        self.proj, self.norm = torch.nn.Linear(4, 4, bias=False), torch.nn.RMSNorm(4)
        self.cache = None

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(name, tensor[-4:])

    def load(self, name, tensor):
        self.get_parameter(name).data.copy_(tensor)


class OnThreads(Model):
    def load(self, name, tensor):
        with ThreadPoolExecutor() as pool:
            pool.submit(super().load, name, tensor).result()


class Quantised(Model):
    quant_method = type("Fp8LinearMethod", (), {})()


class DropsACache(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        if name == "proj.weight":
            self.cache = None


class KeepsItsParameters(Model):
    def __init__(self):
        super().__init__()
        self.get_parameter = dict(self.named_parameters()).get


class NeedsMemory(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        assert self.get_parameter(name).is_cpu


def update(ps, model, module):
    """As SGLang's hook does, if the post-hook's `module` is one of its own. Returns the report."""
    config = SimpleNamespace(load_format="dummy")
    runner = SimpleNamespace(
        model=model, load_config=config, is_draft_worker=False, eplb_manager=None, enable_elastic_ep=False
    )
    self = SimpleNamespace(model_runner=runner, hooks=0)

    def post_hook():
        self.hooks += 1

    post_hook.__module__ = module
    report = ps.publish(
        "a",
        TENSORS,
        lambda paths: update_weights_from_ipc(None, paths[0][1], run=model.load_weights, post_hook=post_hook),
    )
    assert self.hooks == 1
    return report


@pytest.mark.parametrize(
    ("kind", "caller", "nbytes"),
    [
        (Model, "sglang.hook", SLICED),
        (OnThreads, "sglang.hook", SLICED),
        (Model, "another.engine", WHOLE),
        (Quantised, "sglang.hook", WHOLE),
        (DropsACache, "sglang.hook", WHOLE),
        (KeepsItsParameters, "sglang.hook", WHOLE),
        (NeedsMemory, "sglang.hook", WHOLE),
    ],
)
def test_in_doubt_tensors_are_taken_whole_and_none_is_refused(ps, kind, caller, nbytes):
    model = kind()
    report = update(ps, model, caller)
    assert (report.delivered_bytes, report.missing) == (nbytes, ())
    assert all(torch.equal(tensor, TENSORS[name][-4:]) for name, tensor in model.state_dict().items())


def test_wide_floats_are_not_cast_into_a_quantised_checkpoints_parameters(ps):
    model = Quantised().to(torch.float8_e4m3fn)
    model.config, before = SimpleNamespace(quantization_config={"quant_method": "fp8"}), model.proj.weight.float()
    with pytest.raises(errors.WorkerError, match=r"keeps 'proj\.weight', 'norm\.weight' quantised"):
        update(ps, model, "sglang.hook")
    assert torch.equal(model.proj.weight.float(), before)
