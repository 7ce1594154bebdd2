"""Real steps of TRL's trainers, judged by TRL's own difference between its log-probabilities and vLLM's."""

import json
import os
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from tests.support import tiny
from tests.support.jobs import free_port
from tests.vllm.servers import ENV

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def write(folder, kind):
    characters = {character: index for index, character in enumerate("_^$0123456789max(,)=?")}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token="$").save_pretrained(folder)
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
    (server,) = serve(model, (*flags, "--dtype", "float32", "--max-model-len", "64"))
    return {"vllm_mode": "server", "vllm_server_base_url": server.url}


def train(model, folder, ranks, *cases):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port(2)}"]
    command = [sys.executable, *launch * (ranks > 1), "-m", "tests.vllm.trl_script", model, folder, json.dumps(cases)]
    env = {**os.environ, **ENV, "HF_HUB_DISABLE_TELEMETRY": "1", "MASTER_ADDR": "127.0.0.1"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[-8000:]
    for case, line in zip(cases, re.findall(r"^RESULT (.*)", ended.stdout, re.MULTILINE), strict=True):
        result = json.loads(line)
        first, second, third = result["gaps"]
        assert result["sharded"] == ("fsdp" in case)
        assert first < 1e-3, case
        assert min(second, third) > 0.05 if "stale" in case else max(second, third) < 1e-3, (case, result)


def test_one_process(model, server, tmp_path):
    colocated = [{"vllm_enable_sleep_mode": True}, {"lora": True}, {"kind": "RLOO"}]
    served = [server, server | {"lora": True}, server | {"kind": "RLOO"}]
    stale = [server | {"stale": True}, server | {"stale": True, "lora": True}]  # So that the measure is one.
    train(model, tmp_path, 1, *served, *stale, *colocated)


def test_a_tied_model(tmp_path):
    """Each sync follows a sleep that has discarded all weights, so one that leaves any out is refused."""
    asleep = {"vllm_enable_sleep_mode": True}
    evaluated = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "per_device_eval_batch_size": 4}
    head = {"lora": {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}}
    cases = [asleep | evaluated | head, asleep | {"lora": True, "as_if_4bit": True}]
    train(write(tmp_path / "model", "qwen2"), tmp_path, 1, *cases)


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
