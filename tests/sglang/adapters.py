"""Adapters as a trainer has them, and ways to judge a server's answers by them."""

import torch

from tests.sglang.scene import _CHANGES
from tests.sglang.servers import AUTHORISED, PROMPT
from tests.support import trainers
from tests.support.served import build

CLOSE = 0.08
LORA = ("--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", "8", "--lora-target-modules", "all")
# SGLang applies a file's scaling in another order, which only a power of two leaves exact.
FILED = {"target_modules": "all-linear", "lora_alpha": 8}


def policy(seed=1, kind="llama", **options):
    base = build(kind, **_CHANGES.get(kind, {}))
    return trainers.trained(trainers.adapted(base, options, autocast_adapter_dtype=False), seed)


def generate(server, adapter, tokens=2, **more):
    return server.request(tokens, lora_path=adapter, return_logprob=True, top_logprobs_num=5, **more)


def answer(server, adapter, flush=True):
    """A cached prompt is rounded otherwise."""
    if flush:
        server.http.post("/flush_cache?timeout=60", headers=AUTHORISED).raise_for_status()
    response = server.http.post("/generate", json=generate(server, adapter))
    assert response.is_success, response.text + server.log()
    return response.json()["meta_info"]["output_top_logprobs"]


def distance(likeliest, model, tokens=PROMPT):
    with torch.no_grad():
        own = model(torch.tensor([tokens])).logits[0, -1].float().log_softmax(-1)
    return max(abs(own[token].item() - value) for value, token, _ in likeliest)


def answers_as(server, model, adapter="policy"):
    return distance(answer(server, adapter, flush=False)[0], model) < CLOSE
