"""What the real servers in tests/vllm cannot show: a loader that keeps tensors, and a worker on a GPU."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine.engines.vllm import worker as vllm_worker
from checkpoint_engine.engines.vllm.releases import lifecycle
from checkpoint_engine.engines.vllm.releases.lifecycle import Sleep
from checkpoint_engine.worker import VllmColocateWorkerExtension
from tests.support.tensors import fingerprints, model


class Model(torch.nn.Module):
    """Like some of vLLM's, it holds tensors back in an attribute, until their scales come."""

    def __init__(self):
        super().__init__()
        self.pending = {"layer": {}}
        self.processed = []

    def load_weights(self, weights):
        self.pending["layer"].update(weights)


class Layerwise:
    """As much of vLLM's layerwise reload as a model without parameters needs."""

    def get_layerwise_info(self, layer):
        return SimpleNamespace(restore_metadata=({}, {}), load_numel_total=None)

    def is_deferred_attention_layer(self, layer):
        return False

    def initialize_layerwise_reload(self, model):
        pass

    def finalize_layerwise_reload(self, model, config):
        model.processed.append(fingerprints(model.pending["layer"]))


@pytest.fixture
def worker(monkeypatch):
    modules = {
        "vllm": SimpleNamespace(__version__="0.32.0"),
        "vllm.distributed": SimpleNamespace(get_pp_group=None),
        "vllm.config": SimpleNamespace(set_current_vllm_config=nullcontext),
        "vllm.model_executor.layers.vocab_parallel_embedding": SimpleNamespace(UnquantizedEmbeddingMethod=()),
        "vllm.model_executor.model_loader.reload.layerwise": Layerwise(),
        "vllm.model_executor.model_loader.reload.meta": SimpleNamespace(SKIP_TENSORS=set()),
        "vllm.model_executor.model_loader.reload.sanitize": SimpleNamespace(),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    worker, target = VllmColocateWorkerExtension(), Model()
    worker.rank, worker.device = 0, torch.device("cpu")
    worker.model_runner = SimpleNamespace(get_model=lambda: target, drafter=SimpleNamespace(model=Model()))
    worker.vllm_config = SimpleNamespace(
        model_config=SimpleNamespace(model="target", runner_type="pooling", hf_config=None, hf_text_config=None),
        load_config=SimpleNamespace(load_format="auto"),
        speculative_config=SimpleNamespace(draft_model_config=SimpleNamespace(model="target")),
        parallel_config=SimpleNamespace(world_size=1, data_parallel_rank=0, distributed_executor_backend="mp"),
    )
    return worker


@pytest.mark.parametrize("draft", ["target", "another checkpoint"])
def test_tensors_that_a_loader_keeps_outlive_their_bucket(ps, worker, route, draft):
    worker.vllm_config.speculative_config.draft_model_config.model = draft
    results = []
    report = ps.publish("a", model(), lambda paths: results.append(worker.update_weights_from_ipc(paths)))
    assert results == [{"version": report.version}]
    assert worker.model_runner.get_model().processed == [fingerprints(model())]
    assert worker.model_runner.drafter.model.processed == ([fingerprints(model())] if draft == "target" else [])


def test_errors_are_values(worker):
    worker.vllm_config.parallel_config.world_size = 2
    assert "has 2 workers, but there are 1 addresses" in worker.update_weights_from_ipc({"CPU-0": "x"})["error"]
    assert "TypeError" in worker.update_weights_from_ipc(7)["error"]


def test_adapters_stay_loaded_unless_a_sleep_has_discarded_them(ps, worker):
    resets = []
    worker.model_runner.reset_lora_state = lambda: resets.append(None)
    ps.publish("a", model(), worker.update_weights_from_ipc)
    assert not resets
    Sleep.of(worker).discarded = True
    ps.publish("b", model(), worker.update_weights_from_ipc)
    assert len(resets) == 1


def test_the_kv_cache_is_lent_from_the_first_bucket_to_the_end(ps, worker, monkeypatch):
    target, seen = worker.model_runner.get_model(), []

    @contextmanager
    def lend(cache, lent_for, *, reclaimable, fail_if_short):
        seen.append((cache, lent_for, reclaimable, len(target.pending["layer"])))
        yield
        seen.append(len(target.processed))

    monkeypatch.setattr(lifecycle, "optional", lambda module, name: lend if "lent" in name else None)
    worker.model_runner.extensible_kv_cache, worker._kv_cache_reclaimable = "cache", True
    ps.publish("a", model(), worker.update_weights_from_ipc)
    assert seen == [("cache", target, True, 0), 1]


def test_on_a_gpu_the_address_is_chosen_by_device_id(worker, monkeypatch):
    monkeypatch.setattr("checkpoint_engine.engines.addresses.gpu_id", "GPU-{}".format)
    worker.device = torch.device("cuda", 1)
    assert vllm_worker.address_for(worker, [["GPU-0", "first"], ["GPU-1", "second"]]) == "second"
    assert "is on GPU-1, but the addresses are for GPU-0" in worker.update_weights_from_ipc({"GPU-0": "x"})["error"]
