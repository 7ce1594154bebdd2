"""verl's colocated trainer, with its own workers and vLLM servers.

Its arguments are a folder, a kind of tiny model and more of verl's settings.
It never imports the adapter: verl must find that.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import pandas
import pytest
import ray
import torch
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from verl.trainer.ppo.v1 import get_trainer_cls

from checkpoint_engine.errors import UsageError
from tests.support import tiny

FOLDER, KIND = Path(sys.argv[1]), sys.argv[2]
PROMPT = list(range(100, 240))  # More than a block, so that the prefix cache keeps some.
METRICS = FOLDER / "metrics.jsonl"
ROLLOUT = {
    "name": "vllm",
    "dtype": "float32",
    "enforce_eager": True,
    "enable_sleep_mode": False,  # vLLM on the CPU has no allocator for it. It still sleeps, but frees nothing.
    "max_model_len": 512,
    "gpu_memory_utilization": 0.05,
    "log_prob_micro_batch_size_per_gpu": 1,
}
SETTINGS = [
    *("trainer.v1.trainer_mode=checkpoint_engine", "trainer.n_gpus_per_node=2", "trainer.device=cpu"),
    *("trainer.resume_mode=disable", "algorithm.adv_estimator=grpo", "reward.num_workers=0"),
    *(f"data.{part}_files={FOLDER}/prompts.parquet" for part in ("train", "val")),
    *("data.train_batch_size=2", "data.dataloader_num_workers=0"),
    *(f"actor_rollout_ref.model.path={FOLDER}", "actor_rollout_ref.model.use_remove_padding=false"),
    "+actor_rollout_ref.model.override_config.attn_implementation=eager",
    *("actor_rollout_ref.actor.ppo_mini_batch_size=2", "actor_rollout_ref.actor.optim.lr=0.01"),
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=false",
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:fp32}",
    *(f"++actor_rollout_ref.rollout.{name}={value}" for name, value in ROLLOUT.items()),
    "+actor_rollout_ref.rollout.engine_kwargs.vllm={kv_cache_memory_bytes:67108864,compilation_config:'"
    '{"custom_ops":["none"]}\'}',
    "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.checkpoint_engine={timeout:120}",
]
TRAINING = [
    *("trainer.total_epochs=3", "trainer.val_before_train=false", "trainer.logger=[file]", "reward.num_workers=1"),
    *("reward.custom_reward_function.path=pkg://tests.vllm.verl_reward", "reward.custom_reward_function.name=reward"),
    *("data.max_prompt_length=16", "data.max_response_length=16", "actor_rollout_ref.rollout.n=4"),
    *("actor_rollout_ref.rollout.calculate_log_probs=true", "actor_rollout_ref.rollout.agent.num_workers=1"),
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
REFUSED = {
    "dp": {
        "rollout.name=sglang": "rollout.name is sglang",
        "rollout.disaggregation.enabled=true": "prefill and decode",
        "actor.fsdp_config.qat.enable=true": "qat.enable is set",
        "+rollout.checkpoint_engine.engine_kwargs.checkpoint_engine.keep=2": "has ['keep']",
    },
    "megatron": {
        "actor.megatron.vanilla_mbridge=true": "only Megatron-Bridge's",
        "actor.megatron.use_megatron_fsdp=true": "Megatron-FSDP's shards",
        "model.lora.rank=8": "only be sent merged",
        "rollout.quantization=fp8": "rollout.quantization is set",
    },
    "veomni": {
        "actor.strategy=veomni": "actor.strategy is veomni",
        "+model.override_config.quantization_config=fp8": "the model's quantization_config",
    },
}


def write_folder():
    model = tiny.build(KIND, torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 1  # Otherwise the layers would hardly matter to the answer.
    model.save_pretrained(FOLDER)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(500)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(FOLDER)
    row = {"prompt": [{"role": "user", "content": "w7"}], "data_source": "", "reward_model": {"ground_truth": ""}}
    pandas.DataFrame([row] * 2).to_parquet(FOLDER / "prompts.parquet")


def on_actors(trainer, function, *arguments):
    def call(holder):
        (worker,) = holder.worker_dict.values()
        return function(worker, worker.actor.engine, *arguments)

    return ray.get([actor.__ray_call__.remote(call) for actor in trainer.actor_rollout_wg.workers])


def train(worker, engine):
    """A step of verl's optimiser that moves every trained tensor."""
    with engine.train_mode():
        tokens = torch.tensor([PROMPT])
        engine.module(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        engine.optimizer_step()


def log_probabilities(worker, engine, answer):
    with engine.eval_mode(), torch.no_grad():
        logits = engine.module(input_ids=torch.tensor([PROMPT + answer]), use_cache=False).logits[0]
    return logits[len(PROMPT) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].tolist()


def spoil(worker, engine, value):
    """Sets one trained element on the last rank, and returns what it was."""
    if torch.distributed.get_rank() == 1:
        parameter = next(p for p in engine.module.parameters() if p.requires_grad).data
        shard = getattr(parameter, "_local_tensor", parameter).view(-1)
        before, shard[0] = shard[0].item(), value
        return before
    return None


def count_collectives(worker, engine):
    """FSDP shards over the default group here, and `publish` has groups of its own."""
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


def errors_of_servers(trainer, step):
    """For each replica, how far its log-probabilities are from the actor's."""
    errors = []
    for replica in trainer.llm_server_manager.get_replicas():
        sampling = {"temperature": 0, "max_tokens": 16, "logprobs": True, "ignore_eos": True}
        output = ray.get(replica.servers[0].generate.remote(PROMPT, sampling, str(time.monotonic())), timeout=120)
        assert output.extra_fields["global_steps"] == step
        expected = on_actors(trainer, log_probabilities, list(output.token_ids))[0]
        errors.append(max(abs(a - b) for a, b in zip(output.log_probs, expected, strict=True)))
    print(f"step {step}: {errors}", flush=True)
    return errors


def sync(trainer, step):
    trainer.global_steps, trainer.timing_raw, trainer.curr_step_profile = step, {}, False
    before = on_actors(trainer, count_collectives)[0]
    trainer.on_sample_end()
    trainer.on_step_end()
    collectives = on_actors(trainer, count_collectives)[0] - before
    report = on_actors(trainer, lambda worker, engine: worker._report)[0]
    print(f"step {step}: {collectives} collectives\n{report}", flush=True)
    assert trainer._consume_sync_metrics() == report.metrics()
    settings = trainer.config.actor_rollout_ref
    if not settings.model.lora_rank:  # An adapter's factors are gathered, and every worker takes all of them.
        assert collectives == settings.rollout.free_cache_engine  # verl's own barrier, before it wakes the cache.
        share = 1 / settings.rollout.tensor_model_parallel_size
        assert [w.delivered_bytes / report.total_bytes for w in report.workers] == pytest.approx([share] * 2, abs=0.03)


def configured(*settings):
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = compose("ppo_trainer", list(settings))
    OmegaConf.resolve(config)
    return config


def check_refusals():
    """Each setting is one that verl's own config has, unless it begins with a plus."""
    common = [f"actor_rollout_ref.model.path={FOLDER}", "actor_rollout_ref.rollout.name=vllm"]
    for engine, refused in REFUSED.items():
        settings = [re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", setting) for setting in refused]
        with pytest.raises(UsageError) as raised:
            get_trainer_cls("checkpoint_engine")(configured(f"model_engine={engine}", *common, *settings))
        assert str(raised.value).count("; ") == len(refused) - 1, raised.value
        assert all(reason in str(raised.value) for reason in refused.values()), raised.value


def check_syncs(config):
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
    trainer.init()
    assert max(errors_of_servers(trainer, 0)) < 1e-4

    for step in (1, 2):
        on_actors(trainer, train)
        assert min(errors_of_servers(trainer, step - 1)) > 0.02
        sync(trainer, step)
        assert max(errors_of_servers(trainer, step)) < 1e-4

    _, before = on_actors(trainer, spoil, float("nan"))
    with pytest.raises(Exception, match="NaN"):
        sync(trainer, 3)
    on_actors(trainer, spoil, before)
    on_actors(trainer, train)
    sync(trainer, 4)
    assert max(errors_of_servers(trainer, 4)) < 1e-4


def check_training(config):
    """A whole run of verl's own. It reports how far the rollout's probabilities are from the actor's."""
    from verl.trainer.main_ppo import TaskRunnerV1, run_ppo

    run_ppo(config, TaskRunnerV1)
    steps = [json.loads(line)["data"] for line in METRICS.read_text().splitlines()]
    print([(step["actor/grad_norm"], step["training/rollout_probs_diff_max"]) for step in steps])
    assert len(steps) == 3
    assert all(step["actor/grad_norm"] > 0.01 and step["training/rollout_probs_diff_max"] < 1e-6 for step in steps)


def main():
    write_folder()
    is_training = "--train" in sys.argv
    settings = [*SETTINGS, *TRAINING * is_training, *(word for word in sys.argv[3:] if word != "--train")]
    check_refusals()
    env = {name: value for name, value in os.environ.items() if name.startswith(("VERL_", "VLLM_", "PYTHONPATH"))}
    ray.init(runtime_env={"env_vars": env | {"VERL_FILE_LOGGER_PATH": str(METRICS), "TRANSFER_QUEUE_ENABLE": "1"}})
    (check_training if is_training else check_syncs)(configured(*settings))
    print("all syncs arrived")


if __name__ == "__main__":
    main()
