"""What the tests of trainers share: ways to judge a server by a trainer's model."""

from itertools import count

import torch

from checkpoint_engine import VllmEngine
from tests.vllm.servers import PROMPT

SMALL = ("--max-model-len", "256", "--dtype", "bfloat16")
_steps = count()


def publish(ps, source, server, **options):
    return ps.publish(f"step-{next(_steps)}", source, VllmEngine(server.url), **options)


def publish_from_two(two, make, server, **options):
    """`make` gives the source on each rank."""
    name, url = f"step-{next(_steps)}", server.url
    return two.each(lambda state: state.ps.publish(name, make(), VllmEngine(url), **options))[0]


def distance(answer, model):
    """The largest difference from the trainer's log-probabilities, among the server's likeliest first tokens."""
    with torch.no_grad():
        own = model(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)
    return max(abs(own[int(token.partition(":")[2])].item() - value) for token, value in answer[0].items())
