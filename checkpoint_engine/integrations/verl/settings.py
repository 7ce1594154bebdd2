"""Which of verl's settings the colocated trainer supports. It refuses the others before any worker starts."""

from collections.abc import Iterator, Mapping
from typing import Any

from checkpoint_engine.errors import UsageError

NAME = "checkpoint_engine"
_STRATEGIES = ("fsdp", "fsdp2", "megatron")
_QUANTISING = ("rollout.quantization", "rollout.engine_kwargs.vllm.quantization", "rollout.qat.enable")
_OPTIONS = ("timeout", "verify", "strict", "check_finite")

Config = Mapping[str, Any]
"""The section `actor_rollout_ref` of verl's config."""


def publish_options(config: Config) -> dict[str, Any]:
    """The arguments for `publish` that the user has set under `engine_kwargs`, where the backend's options also are."""
    return dict(_setting(config, f"rollout.checkpoint_engine.engine_kwargs.{NAME}") or {})


def sends_adapter(config: Config) -> bool:
    """Whether verl serves a LoRA adapter beside the base, and does not merge the two."""
    rank = "model.lora.rank" if _setting(config, "actor.strategy") == "megatron" else "model.lora_rank"
    return bool(_setting(config, rank)) and not _setting(config, "model.lora.merge")


def require_supported(config: Config, hf_config: Any) -> None:
    """`hf_config` is the model's config of transformers."""
    if reasons := list(_obstacles(config, hf_config)):
        raise UsageError(
            f"trainer_mode={NAME} cannot run with these settings of actor_rollout_ref: {'; '.join(reasons)}. "
            "Change them, or use trainer_mode=sync"
        )


def _obstacles(config: Config, hf_config: Any) -> Iterator[str]:
    strategy, rollout = _setting(config, "actor.strategy"), _setting(config, "rollout.name")
    if strategy not in _STRATEGIES:
        yield f"actor.strategy is {strategy}, and only the shards of {', '.join(_STRATEGIES)} can be read"
    if rollout != "vllm":
        yield f"rollout.name is {rollout}, and only verl's servers of vllm can be reached"
    if _setting(config, "rollout.disaggregation.enabled"):
        yield "rollout.disaggregation is enabled, and verl's prefill and decode servers cannot be reached"
    engine = "actor.megatron" if strategy == "megatron" else "actor.fsdp_config"
    quantising = [name for name in (*_QUANTISING, f"{engine}.qat.enable") if _setting(config, name)]
    if getattr(hf_config, "quantization_config", None):
        quantising.append("the model's quantization_config")
    if quantising:
        yield f"{quantising[0]} is set, and verl patches a quantised vLLM to load in a way of its own"
    if strategy == "megatron" and _setting(config, "actor.megatron.vanilla_mbridge"):
        yield "actor.megatron.vanilla_mbridge is set, and only Megatron-Bridge's conversion can be traced"
    if strategy == "megatron" and _setting(config, "actor.megatron.use_megatron_fsdp"):
        yield "actor.megatron.use_megatron_fsdp is set, and Megatron-FSDP's shards cannot be read"
    if strategy == "megatron" and sends_adapter(config):
        yield "model.lora.merge is false, and a Megatron actor's adapter can only be sent merged"
    if unknown := sorted(set(publish_options(config)) - set(_OPTIONS)):
        yield f"rollout.checkpoint_engine.engine_kwargs.{NAME} has {unknown}, and takes only {', '.join(_OPTIONS)}"


def _setting(config: Config, path: str) -> Any:
    """The value at a dotted path, or None if it is absent, as the section of another strategy is."""
    found: Any = config
    for key in path.split("."):
        found = None if found is None else found.get(key)
    return found
