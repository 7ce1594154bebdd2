"""Start an `sglang.Engine` in this process, and compare its answers."""

import pytest

from tests.sglang.servers import PROMPT
from tests.support.jobs import free_port

REQUEST = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4, "temperature": 0}, "return_logprob": True}


def numbers_in(answer):
    return pytest.approx([number for step in answer["meta_info"]["output_token_logprobs"] for number in step[:2]], 1e-4)


def start(folder, **options):
    import sglang

    options |= {"device": "cpu", "attention_backend": "torch_native", "grammar_backend": "none", "dtype": "float32"}
    options |= dict.fromkeys(["skip_tokenizer_init", "disable_overlap_schedule", "sleep_on_idle"], True)
    return sglang.Engine(model_path=folder, tp_size=2, max_total_tokens=2048, nccl_port=free_port(), **options)
