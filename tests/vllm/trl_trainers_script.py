"""Two steps of any of TRL's trainers. It prints how far vLLM's answers were from the trainer's model in each step."""

import json
import sys
from contextlib import ExitStack
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import httpx
import peft
import pyarrow
import torch
import transformers
import vllm

from checkpoint_engine.integrations import trl as adapter
from tests.vllm.trl_script import llm_on_cpu, reward

PROMPT = [13, 14, 15, 16, 5, 17, 10, 18, 19]
LORA = {"target_modules": ["q_proj", "v_proj", "o_proj"], "lora_alpha": 32}
SEEN_PACKAGES = set()
COMMON = {
    **{"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "report_to": "none", "use_cpu": True},
    **{"save_strategy": "no", "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True},
    # The weight decay moves a student even if its teacher is the same model.
    **{"learning_rate": 0.02, "weight_decay": 5.0, "lr_scheduler_type": "constant"},
}


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's causal attention over packed sequences, which `AsyncGRPOTrainer` needs and the CPU lacks."""
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (x[slice(*rows)].transpose(0, 1) for x, rows in ((query, queries), (key, keys), (value, keys)))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def on_cpu(name, module):
    """The patches without which TRL's own trainer needs a GPU. None of them touches its weight sync."""
    if name.startswith("Async"):
        yield patch.object(module, "get_peak_flops_per_device", lambda *_: None)
    if name == "AsyncGRPO":
        yield patch.object(module, "_flash_attn", lambda: SimpleNamespace(flash_attn_varlen_func=varlen_attention))
    if name == "OnlineDPO":
        yield patch.object(module, "LLM", llm_on_cpu)
        yield patch.object(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))
        yield patch.object(torch.accelerator, "empty_cache")


class Judge(transformers.TrainerCallback):
    """Compares the engine's log-probabilities after `PROMPT` with those of the trainer's weights at that time."""

    def __init__(self, trainer, model, lora):
        self.trainer, self.gaps, self.expected, self.versions = trainer, [], [], []
        self.reference = transformers.AutoModelForCausalLM.from_pretrained(model)
        if lora:
            self.reference = peft.get_peft_model(self.reference, peft.LoraConfig(**LORA))
        self.llm = getattr(getattr(trainer, "vllm_generation", trainer), "llm", None)
        if self.llm:
            self.generate, self.sleep = self.llm.generate, self.llm.sleep
            self.llm.generate, self.llm.sleep = self.compare_and_generate, self.discard_and_sleep

    def compare(self, answer):
        state = self.trainer.model.state_dict()
        whole = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state.items()}
        assert not self.reference.load_state_dict(whole, strict=False).missing_keys
        with torch.no_grad():
            self.expected.append(self.reference(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1))
        self.gaps.append(max(abs(self.expected[-1][token].item() - value) for token, value in answer.items()))

    def compare_and_generate(self, *args, **options):
        (output,) = self.generate([{"prompt_token_ids": PROMPT}], vllm.SamplingParams(max_tokens=1, logprobs=5))
        self.compare({token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()})
        return self.generate(*args, **options)

    def discard_and_sleep(self, level):
        """On a GPU, a sleep at level 2 loses the weights."""
        self.llm.apply_model(lambda model: [parameter.data.zero_() for parameter in model.parameters()])
        self.sleep(level=level)

    def on_pre_optimizer_step(self, args, state, control, **_):
        if not self.llm:
            body = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 5, "return_tokens_as_token_ids": True}
            with httpx.Client(base_url=args.vllm_server_base_url, timeout=120, trust_env=False) as http:
                (answer,) = http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["top_logprobs"]
                self.versions.append(http.get("/weight_info").json()["weight_version"])
            self.compare({int(token.removeprefix("token_id:")): value for token, value in answer.items()})


def experimental_packages():
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("trl.experimental.")]
    return {module.__name__.split(".")[2] for module in modules if "__path__" in vars(module)}


def train(model, folder, name, takes=(), lora=False, **options):
    make = getattr(adapter, f"{name}Trainer")
    imported = experimental_packages() - SEEN_PACKAGES
    SEEN_PACKAGES.update(imported)
    module = import_module(make.__bases__[-1].__module__)
    config = getattr(module, f"{name}Config")(folder, **COMMON | options)

    prompts = [[{"role": "user", "content": f"max({n},7)="}] for n in range(32)]
    rows = {"prompt": prompts, "privileged_context": ["7"] * len(prompts)}
    if name in ("GOLD", "IWOPD"):
        rows = {"messages": [[*prompt, {"role": "assistant", "content": "7$"}] for prompt in prompts]}
    arguments = {
        "args": config,
        "train_dataset": datasets.Dataset(pyarrow.table(rows), fingerprint=name),
        "processing_class": transformers.AutoTokenizer.from_pretrained(model),
        "peft_config": peft.LoraConfig(**LORA) if lora else None,
    }
    teacher = transformers.AutoModelForCausalLM.from_pretrained(model)
    teacher.lm_head.weight.data /= 2
    arguments |= {key: {"reward_funcs": reward, "teacher_model": teacher}[key] for key in takes}
    with ExitStack() as stack:
        for change in on_cpu(name, module):
            stack.enter_context(change)
        trainer = make(model, **arguments)
        trainer.add_callback(judge := Judge(trainer, model, lora))
        trainer.train()

    if trainer.accelerator.is_main_process:
        result = {
            "imported": sorted(imported),
            "sharded": any(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters()),
            "gaps": judge.gaps,
            "moved": (judge.expected[-1] - judge.expected[0]).abs().max().item(),
            "versions": judge.versions,
            "logs": [entry for entry in trainer.state.log_history if "loss" in entry],
            "rollout_version": trainer.rollout_worker.model_version if name.startswith("Async") else None,
        }
        print("\nRESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    for case in json.loads(sys.argv[3]):
        train(sys.argv[1], sys.argv[2], **case)
