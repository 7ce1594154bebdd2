"""Real steps of TRL's trainers, judged by the difference between their log-probabilities and vLLM's."""

import json
import os
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.jobs import free_port
from tests.vllm.servers import ENV

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def write(folder, kind):
    characters = {character: index for index, character in enumerate("_^$0123456789max(,)=?")}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)  # GOLD takes no other kind.
    words.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token="$")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    built = tiny.build(kind, torch.float32, vocab_size=len(characters))
    for name, parameter in built.named_parameters():
        parameter.data += "norm" in name
    built.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A mixture of experts, whose module's names are not its checkpoint's."""
    return write(tmp_path_factory.mktemp("model"), "mixtral")


@pytest.fixture(scope="module")
def server(serve, model):
    """As `trl vllm-serve` starts one, with no extension."""
    flags = ("--no-skip-tokenizer-init", "--logprobs-mode", "processed_logprobs", "--enable-scale-out")
    names = ("--served-model-name", "model", model)  # The asynchronous trainers ask for the model by its path.
    (server,) = serve(model, (*flags, *names, "--dtype", "float32", "--max-model-len", "64"))
    return {"vllm_mode": "server", "vllm_server_base_url": server.url}


def run(script, model, folder, ranks, cases):
    """Runs all cases in one job, and returns what the script says of each."""
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port(2)}"]
    command = [sys.executable, *launch * (ranks > 1), "-m", script, model, folder, json.dumps(cases)]
    env = {**os.environ, **ENV, "HF_HUB_DISABLE_TELEMETRY": "1", "MASTER_ADDR": "127.0.0.1"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[-8000:]
    return [json.loads(line) for line in re.findall(r"^RESULT (.*)", ended.stdout, re.MULTILINE)]


def train(model, folder, ranks, *cases):
    for case, result in zip(cases, run("tests.vllm.trl_script", model, folder, ranks, cases), strict=True):
        first, second, third = result["gaps"]
        assert result["sharded"] == ("fsdp" in case)
        assert first < 1e-3, case
        assert min(second, third) > 0.05 if "stale" in case else max(second, third) < 1e-3, (case, result)


def test_one_process(model, server, tmp_path):
    colocated = [{"vllm_enable_sleep_mode": True}, {"lora": True}, {"kind": "RLOO"}]
    served = [server, server | {"lora": True}, server | {"kind": "RLOO"}]
    stale = [server | {"stale": True}, server | {"stale": True, "lora": True}]  # So that the measure is one.
    train(model, tmp_path, 1, *served, *stale, *colocated)


@pytest.mark.exhaustive
def test_a_tied_model(tmp_path):
    """Each sync follows a sleep that has discarded all weights, so one that leaves any out is refused."""
    asleep = {"vllm_enable_sleep_mode": True}
    evaluated = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "per_device_eval_batch_size": 4}
    head = {"lora": {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}}
    cases = [asleep | evaluated | head, asleep | {"lora": True, "as_if_4bit": True}]
    train(write(tmp_path / "model", "qwen2"), tmp_path, 1, *cases)


@pytest.mark.exhaustive
def test_two_processes(model, server, tmp_path):
    divided = {"vllm_tensor_parallel_size": 2}
    train(model, tmp_path, 2, server, divided)


def test_fsdp2(model, server, tmp_path):
    cases = [
        server,
        server | {"lora": True},
        {"vllm_tensor_parallel_size": 2},
        {"vllm_tensor_parallel_size": 2, "lora": True},
    ]
    train(model, tmp_path, 2, *(FSDP2 | case for case in cases))


SHORT = {"max_completion_length": 4}
REWARDED = {"takes": ["reward_funcs"], "num_generations": 4, **SHORT}
TAUGHT = {"takes": ["teacher_model"], **SHORT}
ONLINE_DPO = {"name": "OnlineDPO", "takes": ["reward_funcs"], "max_new_tokens": 4, "max_length": 32, "use_vllm": True}


def asynchronous(server):
    return {"vllm_server_base_url": server["vllm_server_base_url"], "max_concurrent_rollouts": 4, **SHORT}


def train_each(model, folder, ranks, cases):
    """Whenever it was asked, the engine must have had the trainer's weights. Returns the results."""
    results = run("tests.vllm.trl_trainers_script", model, folder, ranks, cases)
    size = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    for case, result in zip(cases, results, strict=True):
        assert len(result["gaps"]) == 2 * case.get("gradient_accumulation_steps", 1), case
        assert max(result["gaps"]) < 1e-4 < 0.05 < result["moved"], (case, result)
        assert result["versions"] == ["0", "1"] * ("vllm_server_base_url" in case), case
        assert result["rollout_version"] == (3 if case["name"].startswith("Async") else None), case
        assert result["sharded"] == ("fsdp" in case), case
        logged = [(log["checkpoint_engine/total_bytes"], log["checkpoint_engine/workers"]) for log in result["logs"]]
        assert logged == [(size, 1)] * 2, case
    return results


def test_each_trainer(model, server, tmp_path):
    served, url = server | {"use_vllm": True}, server["vllm_server_base_url"]
    teachers = {"teacher_server_urls": {"default": url}, "model_init_kwargs": {"attn_implementation": "sdpa"}}
    asleep = {"vllm_gpu_memory_utilization": 0.05, "vllm_enable_sleep_mode": True}
    cases_and_imports = [  # Each case has the experimental packages of TRL that it is the first to import.
        ({"name": "GRPO", **served, **REWARDED}, []),
        ({"name": "Distillation", **served, **TAUGHT}, []),
        ({"name": "GMPO", **served, **REWARDED}, ["gmpo"]),
        ({"name": "GOLD", **served, **TAUGHT, "lmbda": 1.0}, ["gold"]),
        ({"name": "IWOPD", **served, **TAUGHT}, ["iw_opd"]),
        ({"name": "SDFT", **served, **SHORT, "num_generations": 4, "distillation_topk": 8}, ["sdft"]),
        ({"name": "SDPO", **served, **REWARDED, "distillation_weight": 0.5}, ["sdpo"]),
        ({"name": "ServerDistillation", **served, **SHORT, "teacher_model_server_url": url}, ["server_distillation"]),
        ({"name": "AsyncDistillation", **asynchronous(server), **teachers, "lora": True}, ["async_distillation"]),
        (ONLINE_DPO | server | {"lora": True}, ["online_dpo"]),
        (ONLINE_DPO | asleep | {"gradient_accumulation_steps": 2}, []),
    ]
    cases, imports = zip(*cases_and_imports, strict=True)
    assert tuple(result["imported"] for result in train_each(model, tmp_path, 1, cases)) == imports


@pytest.mark.exhaustive
def test_the_other_hooks_on_fsdp2(model, server, tmp_path):
    cases = [{"name": "AsyncGRPO", **asynchronous(server), **REWARDED}, ONLINE_DPO | server]
    train_each(model, tmp_path, 2, [FSDP2 | case for case in cases])
