"""When a worker that SGLang's hook calls takes slices, with loaders of kinds that tests/sglang cannot start."""

import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine import errors, update_weights_from_ipc

TENSORS = {"proj.weight": torch.arange(32.0).view(8, 4), "norm.weight": torch.arange(4.0)}
WHOLE, SLICED = 36 * 4, 20 * 4
STEPS = count()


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


class CopiesAsideOffMeta(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        if name == "proj.weight" and not self.proj.weight.is_meta:
            self.cache = tensor.clone()


class VocabParallelEmbedding(torch.nn.Embedding):
    org_vocab_size = 4


class Tied(Model):
    """It has no layer for its head, and skips the head's tensor."""

    config = SimpleNamespace(tie_word_embeddings=True)

    def __init__(self):
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(4, 4)

    def load(self, name, tensor):
        if name != "lm_head.weight":
            super().load(name, tensor)


def update(ps, model, module, tensors=TENSORS, **options):
    """As SGLang's hook does, if the post-hook's `module` is one of its own. Returns the report."""
    config = SimpleNamespace(load_format="dummy")
    runner = SimpleNamespace(
        model=model, load_config=config, is_draft_worker=False, eplb_manager=None, enable_elastic_ep=False
    )
    self = SimpleNamespace(model_runner=runner, hooks=0)

    def post_hook():
        self.hooks += 1
        try:
            getattr(model, "post_load_weights", list)()
        except OSError as error:
            logging.getLogger(module).warning("it failed: %s", error)

    post_hook.__module__ = module
    report = ps.publish(
        f"step {next(STEPS)}",
        tensors,
        lambda paths: update_weights_from_ipc(None, paths[0][1], run=model.load_weights, post_hook=post_hook),
        **options,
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
        (CopiesAsideOffMeta, "sglang.hook", WHOLE),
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


@pytest.mark.parametrize("bases", [(Tied,), (Tied, Quantised)])
def test_a_head_that_the_loader_skips_must_equal_the_embedding(ps, bases):
    model, tensors = type("Model", bases, {})(), {**TENSORS, "embed_tokens.weight": torch.eye(4)}
    with pytest.raises(errors.MismatchError, match=r"'embed_tokens\.weight' and 'lm_head\.weight'"):
        update(ps, model, "sglang.hook", {**tensors, "lm_head.weight": -torch.eye(4)})
    update(ps, model, "sglang.hook", {**tensors, "lm_head.weight": torch.eye(4)})
    assert torch.equal(model.embed_tokens.weight, torch.eye(4))


def test_a_stored_buffer_may_not_keep_dummy_values(ps):
    model = Model()
    model.register_buffer("scalar", torch.tensor([3e-4]))
    with pytest.raises(errors.WorkerError, match="scalar would be left without real weights"):
        update(ps, model, "sglang.hook")


@pytest.mark.parametrize("traced", ["0", "1"])
def test_an_error_that_the_post_hook_only_logs_fails_the_update(ps, monkeypatch, caplog, traced):
    def fail():
        raise OSError("no memory to repack")

    model = Model()
    model.post_load_weights = fail
    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    with caplog.at_level(logging.ERROR), pytest.raises(errors.WorkerError, match="no memory to repack"):
        update(ps, model, "sglang.hook")


@pytest.mark.parametrize("kind", [Model, Quantised])
def test_weights_that_the_engine_has_discarded_may_not_be_left_out(ps, kind):
    model = kind()
    update(ps, model, "sglang.hook")
    update(ps, model, "sglang.hook", only=["proj.weight"])
    for parameter in model.parameters():
        parameter.data.fill_(9)
    with pytest.raises(errors.WorkerError, match=r"leaves out norm\.weight.*discarded"):
        update(ps, model, "sglang.hook", only=["proj.weight"])
    update(ps, model, "sglang.hook")
    assert torch.equal(model.norm.weight, TENSORS["norm.weight"])
