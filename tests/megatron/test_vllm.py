"""From Megatron's chunks into real vLLM servers, which then give the log-probabilities of transformers' model."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from checkpoint_engine import VllmEngine, errors, model_tensors, read_checkpoint
from tests.megatron import models
from tests.megatron.checks import next_name, server
from tests.support.tensors import fingerprints

PROMPT = [5, 81, 17, 230, 44, 9]
SIZES = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
CHANGES = {
    "qwen3_moe": {**SIZES, "moe_intermediate_size": 128},
    "llama": {
        **SIZES,
        "head_dim": 128,
        "intermediate_size": 384,
        "tie_word_embeddings": True,
    },  # Shards meet in a block.
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def urls(files, tmp_path_factory):
    """Llama's server is quantised."""
    folders = [tmp_path_factory.mktemp("server") for _ in CHANGES]
    for folder, (family, changes) in zip(folders, CHANGES.items(), strict=True):
        config = json.loads(Path(files(family, **changes), "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": FP8} if family == "llama" else config)
        )
    command = [Path(__file__).parents[2] / "scripts/with_vllm.sh", "python", "-m", "tests.megatron.serve", *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield dict(zip(CHANGES, process.stdout.readline().split(), strict=True))
        finally:
            print(file=process.stdin, flush=True)


def answer(url):
    body = {"model": "model", "prompt": PROMPT, "max_tokens": 1, "logprobs": 5, "return_tokens_as_token_ids": True}
    reply = httpx.post(f"{url}/v1/completions", json={**body, "temperature": 0}, timeout=120, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["logprobs"]["top_logprobs"][0]


def distance(url, folder):
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits
    own = logits[0, -1].float().log_softmax(-1)
    return max(abs(own[int(token.partition(":")[2])].item() - value) for token, value in answer(url).items())


def test_a_mixture_of_experts(four, files, urls):
    def publish(folder, url):
        bridge, chunks = models.load(folder, tp=2, pp=2, ep=2, ddp={})
        server().publish(next_name(), model_tensors(chunks, convert=bridge), VllmEngine(url), strict=True)
        bridge.hf_pretrained.config.rms_norm_eps = 0.5
        with pytest.raises(errors.MismatchError, match="rms_norm_eps"):
            server().publish(next_name(), model_tensors(chunks, convert=bridge), VllmEngine(url), strict=True)

    folder, url = files("qwen3_moe", **CHANGES["qwen3_moe"]), urls["qwen3_moe"]
    assert distance(url, folder) > 1
    four.each(publish, folder, url)
    assert distance(url, folder) < 0.08


def test_a_tied_model_is_quantised_on_the_way(four, files, urls, tmp_path):
    def publish(folder, url):
        bridge, chunks = models.load(folder, tp=2, ddp={})
        ps, whole = server(), models.exported(bridge, chunks)
        ps.publish(name := next_name(), model_tensors(chunks, convert=bridge), VllmEngine(url), strict=True)
        ps.save(name, tmp_path / "sharded").result()
        ps.publish(name := next_name(), whole, VllmEngine(url), replicated=True)
        ps.save(name, tmp_path / "gathered").result()
        ps.publish(next_name(), {n: tensor.flip(-1) for n, tensor in whole.items()}, VllmEngine(url), replicated=True)
        ps.publish(next_name(), model_tensors(chunks, convert=bridge), VllmEngine(url), keep=0)

    folder, url = files("llama", **CHANGES["llama"]), urls["llama"]
    assert distance(url, folder) > 1
    four.each(publish, folder, url)
    assert distance(url, folder) < 0.6
    sharded, gathered = (read_checkpoint(tmp_path / name)[0] for name in ("sharded", "gathered"))
    assert sharded["model.layers.0.mlp.up_proj.weight"].dtype is torch.float8_e4m3fn
    assert fingerprints(sharded) == fingerprints(gathered)
