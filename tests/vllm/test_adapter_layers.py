"""Adapters from memory, in vLLM's own manager of a worker in this process."""

import gc
import weakref
from itertools import count

import pytest
import torch
import transformers

from checkpoint_engine import errors
from checkpoint_engine.engines.vllm import adapters
from checkpoint_engine.engines.vllm.contract import IN_MEMORY
from checkpoint_engine.models.adapter import AdapterAlone
from tests.support import tiny, trainers
from tests.vllm.in_process import CPU, Worker

_steps = count()


class LoraWorker(Worker):
    def __init__(self, folder, **arguments):
        super().__init__(folder, enable_lora=True, **arguments)
        from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

        with self.posing():
            self.manager = LRUCacheWorkerLoRAManager(self.vllm_config, CPU, self.model.embedding_modules)
            self.model = self.manager.create_lora_manager(self.model, self.vllm_config)
        self.model_runner.lora_manager = self.manager

    def add_lora(self, request):
        return self.manager.add_adapter(request)

    def remove_lora(self, lora_id):
        return self.manager.remove_adapter(lora_id)

    def take(self, ps, model, name="policy"):
        ps.publish(str(next(_steps)), AdapterAlone(model, [], name).tensors(), self.req_func)

    def step(self, name="policy", number=1):
        """What vLLM does for a request before each step. Returns the adapter's layers."""
        from vllm.lora.request import LoRARequest

        self.manager.add_adapter(LoRARequest(name, number, IN_MEMORY))
        return self.manager._adapter_manager.get_adapter(number).loras


def test_the_text_model_of_a_multimodal_checkpoint(ps, tmp_path):
    text = {**tiny._TEXT, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = trainers.adapted(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path), {"target_modules": ["o_proj"]}
    )
    (worker := LoraWorker(tmp_path, language_model_only=True)).take(ps, model)
    ((name, layer),) = worker.step().items()
    assert name == "language_model.model.layers.1.self_attn.o_proj"
    assert torch.equal(
        layer.lora_a, model.base_model.model.model.layers[1].self_attn.o_proj.lora_A.a0.weight.bfloat16()
    )


def test_a_layer_that_latent_attention_absorbs_is_refused_unless_vllm_adapts_it_there(ps, tmp_path):
    dense = {"kind": "deepseek_v3", "first_k_dense_replace": 2}  # The CPU has no experts that take adapters.
    tiny.write(tmp_path, **dense)
    worker = LoraWorker(tmp_path)
    worker.take(ps, trainers.adapted(tiny.build(**dense), {"target_modules": ["q_b_proj"]}))
    model = trainers.adapted(tiny.build(**dense), {"target_modules": ["kv_b_proj"]})
    if any(hasattr(layer, "_apply_lora_projection") for layer in worker.model.modules()):
        worker.take(ps, model)
        assert all(name.endswith("kv_b_proj") for name in worker.step())
    else:
        with pytest.raises(errors.WorkerError, match="would decode without the adapter"):
            worker.take(ps, model)


def test_memory_is_freed_once_no_request_can_need_it(ps, tmp_path, monkeypatch):
    tiny.write(tmp_path, "llama")
    worker, model = LoraWorker(tmp_path), trainers.adapted(tiny.build("llama"), {})
    free = worker.checkpoint_engine_free_adapters

    def given(name, number):
        worker.take(ps, model, name)
        worker.step(name, number)
        return weakref.ref(next(iter(adapters.Adapters.of(worker)._current[name].tensors.values())))

    def alive(*references):
        gc.collect()
        return [reference() is not None for reference in references]

    assert alive(*(given("policy", number) for number in (1, 2, 3))) == [False, True, True]  # One is kept, to undo.
    removed, named_again = given("removed", 4), given("named again", 5)
    for number in (4, 5):
        worker.remove_lora(number)
    worker.step("named again", 5)
    assert (free(None, True), alive(removed, named_again)) == ([], [False, True])

    unlisted = given("unlisted", 6)
    assert free(["policy", "unlisted"], False) == []
    assert free(["policy"], False) == ["unlisted"]
    assert worker.step("unlisted", 6)  # This request was waiting when the server unloaded it.
    assert free(["policy"], False) == ["unlisted"]
    monkeypatch.setattr(adapters, "_UNLOADED_KEPT_S", 0)
    assert (free(["policy"], False), alive(unlisted, named_again)) == ([], [False, True])
    assert not worker.manager.list_adapters()
