"""Processes that hold a vLLM of their own, or a Ray cluster."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil

from tests.vllm.servers import ENV, PROMPT

OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 512,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"custom_ops": ["none"]},
    "generation_config": "vllm",
}
LONG = list(range(100, 240))  # More than a block, so that the prefix cache keeps some of it.


@contextmanager
def with_descendants(*actors):
    """Ends the processes that these have started."""
    try:
        yield
    finally:
        for actor in actors:
            for child in psutil.Process(actor.pid).children(recursive=True):
                with suppress(psutil.Error):
                    shared = {found.path for found in child.memory_maps() if found.path.startswith("/dev/shm/psm_")}
                    child.send_signal(signal.SIGKILL)
                    for path in shared:
                        with suppress(FileNotFoundError):
                            os.unlink(path)


def start_llm(state, model, **options):
    from vllm import LLM

    os.environ.update(ENV)
    state.llm = LLM(str(model), **OPTIONS | options)


def sampling(tokens=2):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True, detokenize=False)


def steps_of(output):
    """As `Server.answer` gives them."""
    return [{f"token_id:{token}": entry.logprob for token, entry in s.items()} for s in output.outputs[0].logprobs]


def answer(llm, prompt=PROMPT, **options):
    return steps_of(llm.generate({"prompt_token_ids": prompt}, sampling(), use_tqdm=False, **options)[0])


def alike(answer, other):
    """Requests round differently if they share a batch, or find their start in the cache."""
    pairs = list(zip(answer, other, strict=True))
    return all(a.keys() == b.keys() and max(abs(a[token] - b[token]) for token in a) < 1e-3 for a, b in pairs)
