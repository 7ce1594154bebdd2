"""A user's TRL script. It prints, for each step, how far vLLM's log-probabilities were from the trainer's."""

import json
import sys

import accelerate
import datasets
import peft
import pyarrow
import torch
import trl
from trl.generation import vllm_generation

from checkpoint_engine.integrations.trl import GRPOTrainer, RLOOTrainer
from tests.vllm.objects import OPTIONS

KEY = "sampling/sampling_logp_difference/mean"

# What vLLM needs on a CPU with no kernels.
cpu = {name: OPTIONS[name] for name in ("enforce_eager", "kv_cache_memory_bytes", "compilation_config")}
LLM = vllm_generation.LLM


def llm_on_cpu(**options):
    return LLM(**options | cpu | {"dtype": "float32", "enable_sleep_mode": False})


vllm_generation.LLM = llm_on_cpu


def allow_fsdp(init):
    """accelerate ignores its FSDP plug-in on the CPU, though all of it works there."""

    def with_fsdp(state, *args, fsdp_plugin=None, **options):
        init(state, *args, **options)
        if (fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin")) is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    return with_fsdp


accelerate.state.AcceleratorState.__init__ = allow_fsdp(accelerate.state.AcceleratorState.__init__)


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def train(model, folder, kind="GRPO", lora=False, stale=False, as_if_4bit=False, **options):
    config = getattr(trl, f"{kind}Config")(
        folder,
        **{"use_vllm": True, "vllm_gpu_memory_utilization": 0.05, "vllm_max_model_length": 64, "use_cpu": True},
        **{"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4},
        **{"learning_rate": 0.02, "logging_steps": 1, "report_to": "none", "save_strategy": "no", "bf16": False},
        **{"gradient_checkpointing": False, "disable_tqdm": True, **options},
    )
    prompts = datasets.Dataset(pyarrow.table({"prompt": [f"max({n},7)=" for n in range(16)]}), fingerprint="prompts")
    more = lora if isinstance(lora, dict) else {}
    adapter = peft.LoraConfig(target_modules="all-linear", lora_alpha=32, **more) if lora else None
    held_out = datasets.Dataset(pyarrow.table({"prompt": ["max(7,7)="]}), fingerprint="held-out")
    make = {"GRPO": GRPOTrainer, "RLOO": RLOOTrainer}[kind]
    trainer = make(model, reward, config, prompts, held_out, peft_config=adapter)
    if as_if_4bit:  # Then TRL merges the adapter.
        trainer.model.get_base_model().is_loaded_in_4bit = True
    generation, gaps = trainer.vllm_generation, []
    sync, generate = generation.sync_weights, generation.generate

    def compared(**arguments):
        """RLOO logs no difference, so it is taken here."""
        generation.logprobs = 0
        prompts, completions, theirs, *_ = result = generate(**arguments)
        with torch.no_grad():
            logits = trainer.model(torch.tensor([prompts[0] + completions[0]])).logits[0, len(prompts[0]) - 1]
        gaps.append(abs(logits.log_softmax(-1)[completions[0][0]].item() - theirs[0][0][0]))
        return result

    if kind == "RLOO":
        generation.generate = compared
    if stale:
        generation.sync_weights = lambda: trainer.state.global_step or sync()
    trainer.train()
    sharded = any(type(parameter).__name__ == "DTensor" for parameter in trainer.model.parameters())
    if trainer.accelerator.is_main_process:
        gaps = gaps or [entry[KEY] for entry in trainer.state.log_history if KEY in entry]
        print("\nRESULT", json.dumps({"gaps": gaps, "sharded": sharded}), flush=True)


if __name__ == "__main__":
    for case in json.loads(sys.argv[3]):
        train(sys.argv[1], sys.argv[2], **case)
