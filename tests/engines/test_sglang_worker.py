"""The reloading of an SGLang model, with loaders and layers of kinds that tests/sglang cannot start."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.nn import Linear, Module, Parameter

from checkpoint_engine import errors
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.engines.served_models import ServedModels
from checkpoint_engine.engines.sglang.built import note_built
from checkpoint_engine.engines.sglang.model_state import ModelState
from checkpoint_engine.engines.sglang.reloader import Reloader
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver

TENSORS = {"proj.weight": torch.arange(32.0).view(8, 4), "norm.weight": torch.arange(4.0)}
OWN = TENSORS["proj.weight"][-4:]
WHOLE, SLICED = 36 * 4, 20 * 4
STEPS = count()


class Model(Module):
    """The second of two tensor-parallel workers."""

    def __init__(self):
        super().__init__()
        self.proj, self.norm = Linear(4, 4, bias=False), torch.nn.RMSNorm(4)
        self.cache = None

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(name, tensor[-4:])

    def load(self, name, tensor):
        parameter = dict(self.named_parameters())[name]
        getattr(parameter, "weight_loader", lambda parameter, tensor: parameter.data.copy_(tensor))(parameter, tensor)


class OnThreads(Model):
    def load(self, name, tensor):
        with ThreadPoolExecutor() as pool:
            pool.submit(super().load, name, tensor).result()


class DropsACache(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        if name == "proj.weight":
            self.cache = None


class KeepsItsParameters(Model):
    def __init__(self):
        super().__init__()
        kept = list(self.named_parameters())
        self.named_parameters = lambda *args, **options: iter(kept)


class CachesItsParameters(Model):
    def load(self, name, tensor):
        vars(self).setdefault("_cached_params_dict", dict(self.named_parameters()))[name].data.copy_(tensor)


class NeedsMemory(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        assert self.get_parameter(name).is_cpu


class CopiesAsideOffMeta(Model):
    def load(self, name, tensor):
        super().load(name, tensor)
        if name == "proj.weight" and not self.proj.weight.is_meta:
            self.cache = tensor.clone()


class AssignsData(Model):
    def load(self, name, tensor):
        if name == "proj.weight":
            self.proj.weight.data = tensor
        else:
            super().load(name, tensor)


class Derives(Model):
    """After every call, whichever tensors it brought."""

    def load_weights(self, weights):
        super().load_weights(weights)
        self.cache = self.proj.weight.data * self.norm.weight.data


class UnquantizedMethod:
    def process_weights_after_loading(self, layer):
        layer.is_ready = True


class UnquantizedFlippingMethod:
    def process_weights_after_loading(self, layer):
        layer.weight.data.copy_(layer.weight.data.flip(0))


class Fp8Method(UnquantizedMethod):
    pass


class PackingMethod:
    def process_weights_after_loading(self, layer):
        layer.weight = Parameter(layer.weight.data.flip(0).flatten() * getattr(layer, "factor", 1), requires_grad=False)


class BaseLayerWithLoRA(Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer, self.weight = layer, layer.weight


class VocabParallelEmbedding(torch.nn.Embedding):
    org_vocab_size = 4


class Tied(Model):
    """It has no layer for its head, and skips the head's tensor."""

    def __init__(self):
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(4, 4)

    def load(self, name, tensor):
        if name != "lm_head.weight":
            super().load(name, tensor)


def started(model, method, **settings):
    """As SGLang starts a model whose `proj` has this method."""
    model.requires_grad_(False).proj.quant_method = method()
    note_built(model)
    vars(model.proj).update(settings)
    model.load_weights([])
    model.proj.quant_method.process_weights_after_loading(model.proj)
    return model


def reloader_of(model, shared=None):
    def end_weight_update(run_post_load):
        if method := getattr(model.proj, "quant_method", None):
            method.process_weights_after_loading(model.proj)

    updater = SimpleNamespace(weight_scope=nullcontext, begin_weight_update=list, end_weight_update=end_weight_update)
    settings = {"device": "cpu", "eplb_manager": None, "model_config": SimpleNamespace(hf_text_config=None)}
    return Reloader(SimpleNamespace(model=model, weight_updater=updater, **settings), shared)


def update(ps, model, tensors=TENSORS, drafts=(), **options):
    """Returns the report."""
    reloaders, config = [reloader_of(model), *drafts], SimpleNamespace(tie_word_embeddings=isinstance(model, Tied))
    served = ServedModels(reloaders[0], drafts, False, config, config, computes_logits=True)

    def choose(catalogue, selected):
        traced = served.traced(catalogue, selected, Recent())
        for reloader, found in zip(reloaders, traced.traces, strict=True):
            reloader.begin(found.trace)
        return traced.choice

    def each(method):
        return lambda *args: [method(reloader, *args) for reloader in reloaders]

    def work(paths):
        with torch.no_grad():
            Receiver().receive(paths[0][1], None, Loader(choose, each(Reloader.load), each(Reloader.finish)))

    return ps.publish(f"step {next(STEPS)}", tensors, work, **options)


@pytest.mark.parametrize(
    ("kind", "nbytes"),
    [
        (Model, SLICED),
        (OnThreads, SLICED),
        (DropsACache, SLICED),
        (CopiesAsideOffMeta, WHOLE),
        (KeepsItsParameters, WHOLE),
        (NeedsMemory, WHOLE),
        (AssignsData, WHOLE),
    ],
)
def test_in_doubt_tensors_are_taken_whole_and_none_is_refused(ps, kind, nbytes):
    model = kind()
    memory = model.proj.weight.data
    report = update(ps, model)
    assert (report.delivered_bytes, report.missing) == (nbytes, ())
    assert all(torch.equal(tensor, TENSORS[name][-4:]) for name, tensor in model.state_dict().items())
    assert model.proj.weight.data_ptr() == memory.data_ptr()


def test_a_layer_that_gets_only_zeros_is_not_skipped(ps):
    class AllPadding(Model):
        def load(self, name, tensor):
            self.proj.weight.data.zero_() if name == "proj.weight" else super().load(name, tensor)

    update(ps, model := AllPadding())
    assert not model.proj.weight.any()


@pytest.mark.parametrize("kind", [Model, CachesItsParameters, CopiesAsideOffMeta, AssignsData])
@pytest.mark.parametrize("method", [UnquantizedFlippingMethod, PackingMethod])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_repacked_layer_is_processed_once_into_its_old_memory(ps, kind, method, has_lora):
    model = started(kind(), method)
    layer, memory = model.proj, model.proj.weight.data
    model.proj = wrapper = BaseLayerWithLoRA(layer) if has_lora else layer
    for factor in (1, 2):
        assert update(ps, model, {name: tensor * factor for name, tensor in TENSORS.items()}).missing == ()
        assert torch.equal(memory.flatten(), OWN.flip(0).flatten() * factor)
    assert model.proj is wrapper
    assert wrapper.weight.data_ptr() == layer.weight.data_ptr() == memory.data_ptr()


def test_only_layers_that_processing_may_change_are_staged():
    methods = (UnquantizedMethod, UnquantizedFlippingMethod, Fp8Method)
    assert [list(reloader_of(started(Model(), method)).staged) for method in methods] == [[], ["proj"], ["proj"]]


def test_processing_sees_what_the_model_has_set_since_building_the_layer(ps):
    update(ps, model := started(Model(), PackingMethod, factor=3))
    assert torch.equal(model.proj.weight, OWN.flip(0).flatten() * 3)


@pytest.mark.parametrize("traced", ["0", "1"])
def test_a_float_that_processing_takes_from_the_weights_must_stay_the_same(ps, monkeypatch, traced):
    class ScaleMethod:
        def process_weights_after_loading(self, layer):
            layer.scale_float = float(layer.weight.data.numpy().max())

    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    model = Model()
    model.proj.weight.data.fill_(OWN.max())
    update(ps, started(model, ScaleMethod))
    assert torch.equal(model.proj.weight, OWN)
    with pytest.raises(errors.WorkerError, match="change scale_float of proj"):
        update(ps, model, {name: tensor * 2 for name, tensor in TENSORS.items()})


def test_a_model_that_has_copied_a_weight_in_a_forward_pass_is_refused():
    model = Model()
    state = ModelState(SimpleNamespace(model=model, load_config=SimpleNamespace(load_format="auto")))
    model.proj._mix_up_weight_padded = None
    assert not state.refusal
    model.proj._mix_up_weight_padded = model.proj.weight.data.clone()
    assert "copies of the weights of proj" in state.refusal


def test_weights_are_derived_from_the_checkpoints_form_alone(ps):
    model = started(Derives(), PackingMethod)
    memory = model.cache
    assert update(ps, model).delivered_bytes == SLICED
    assert torch.equal(memory, OWN * TENSORS["norm.weight"])
    assert model.cache is memory
    with pytest.raises(errors.WorkerError, match=r"derives weights from proj.*send their tensors too"):
        update(ps, model, only=["norm.weight"])


@pytest.mark.parametrize(("kind", "traced"), [(NeedsMemory, "1"), (Model, "0")])
def test_without_a_trace_a_repacked_layer_is_refused_and_any_other_is_loaded(ps, monkeypatch, kind, traced):
    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    model = started(kind(), PackingMethod)
    before = model.proj.weight.clone()
    with pytest.raises(errors.WorkerError, match="has repacked proj"):
        update(ps, model)
    assert torch.equal(model.proj.weight, before)
    update(ps, model := started(kind(), Fp8Method))
    assert torch.equal(model.proj.weight, OWN)


def test_a_quantised_layer_whose_building_was_not_seen_is_refused(ps):
    model = Model()
    model.proj.quant_method = Fp8Method()
    with pytest.raises(errors.WorkerError, match="has repacked proj"):
        update(ps, model)


@pytest.mark.parametrize("traced", ["0", "1"])
def test_wide_floats_are_not_cast_into_a_quantised_checkpoints_parameters(ps, monkeypatch, traced):
    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    model = started(Model().to(torch.float8_e4m3fn), Fp8Method)
    before = model.proj.weight.float()
    with pytest.raises(errors.WorkerError, match=r"keeps 'proj\.weight'.* quantised"):
        update(ps, model)
    assert torch.equal(model.proj.weight.float(), before)


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_no_collective_runs_in_a_dry_run_or_in_staging(ps, process_group):
    calls = []

    class Reduces(Model):
        def load(self, name, tensor):
            torch.distributed.all_reduce(torch.ones(1))
            calls.append(name)
            super().load(name, tensor)

    class ReducingMethod:
        def process_weights_after_loading(self, layer):
            torch.distributed.all_reduce(torch.ones(1))

    assert update(ps, Reduces()).delivered_bytes == WHOLE
    assert sorted(calls) == sorted(TENSORS)
    with pytest.raises(errors.WorkerError, match="process proj in a collective"):
        update(ps, started(Model(), ReducingMethod))


@pytest.mark.parametrize("traced", ["0", "1"])
def test_the_main_model_alone_loads_what_a_draft_shares(ps, monkeypatch, traced):
    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    model, draft = Model(), Model()
    draft.proj.weight = model.proj.weight
    tensors = TENSORS | {f"draft.{name}": -tensor for name, tensor in TENSORS.items()}
    update(ps, model, tensors, [reloader_of(draft, {draft.proj})])
    assert draft.proj.weight is model.proj.weight
    assert torch.equal(model.proj.weight, OWN)
    assert torch.equal(draft.norm.weight, -TENSORS["norm.weight"])


@pytest.mark.parametrize("traced", ["0", "1"])
def test_a_head_that_the_loader_skips_must_equal_the_embedding(ps, monkeypatch, traced):
    monkeypatch.setenv("PS_SGLANG_TRACE", traced)
    model, tensors = Tied(), {**TENSORS, "embed_tokens.weight": torch.eye(4)}
    with pytest.raises(errors.MismatchError, match=r"'embed_tokens\.weight' and 'lm_head\.weight'"):
        update(ps, model, {**tensors, "lm_head.weight": -torch.eye(4)})
    update(ps, model, {**tensors, "lm_head.weight": torch.eye(4)})
    assert torch.equal(model.embed_tokens.weight, torch.eye(4))
