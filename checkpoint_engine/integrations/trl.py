"""TRL's trainers, with `publish` as their weight sync. Import them from here in place of `trl`."""

from functools import cached_property, wraps
from itertools import count
from typing import Any
from unittest.mock import patch

import trl
from torch.distributed.tensor import DTensor

from checkpoint_engine.fleet.vllm.engine import VllmEngine
from checkpoint_engine.integrations import require_release
from checkpoint_engine.models.rules import in_files_order
from checkpoint_engine.ps import ParameterServer

require_release("trl", trl.__version__)

from trl.generation import vllm_client, vllm_generation  # noqa: E402
from trl.trainer import grpo_trainer, rloo_trainer  # noqa: E402

__all__ = ["GRPOTrainer", "RLOOTrainer"]


class _Generation(vllm_generation.VLLMGeneration):
    """TRL's link to vLLM, which generates as ever."""

    trainer: Any
    _llm_weights_sleeping: bool

    def _init_vllm(self) -> None:
        self._syncs = count()
        with patch.object(vllm_client.VLLMClient, "init_communicator"):  # That would open TRL's own NCCL group.
            super()._init_vllm()

    @cached_property
    def _sharded(self) -> bool:
        parameters = self.trainer.model.parameters()
        return bool(self._dist.is_fsdp or self._dist.is_zero3) or any(isinstance(p, DTensor) for p in parameters)

    @cached_property
    def _ps(self) -> ParameterServer:
        accelerator = self.accelerator
        if accelerator.num_processes == 1 or (self.mode == "colocate" and not self._sharded):
            return ParameterServer(rank=0, world_size=1, device=accelerator.device)  # It has all that its worker needs.
        return ParameterServer(
            rank=accelerator.process_index,
            world_size=accelerator.num_processes,
            device=accelerator.device,
        )

    def sync_weights(self) -> None:
        if self.mode == "server":
            engines = [VllmEngine(self.vllm_client.base_url)] if self.accelerator.is_main_process else []
        else:
            engines = [VllmEngine(self.llm)]
            if self.enable_sleep_mode and self._llm_weights_sleeping:  # TRL wakes the KV cache when it needs that.
                vllm_generation.empty_cache()
                self.llm.wake_up(tags=["weights"])
        model = self.trainer.model  # FSDP1 replaces it when training begins.
        quantised = getattr(model, "is_loaded_in_4bit", False)  # Only TRL can merge adapters into such a base.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._ps.publish(
            f"sync-{next(self._syncs)}",
            in_files_order(inner, self._iter_named_params()) if quantised else model,
            engines,
            keep=2 if self.mode == "server" else 0,
            version=str(self.trainer.state.global_step),
            replicated=quantised or not self._sharded,
        )
        self._llm_weights_sleeping = False


def _publishing(module: Any, base: Any) -> Any:
    """TRL's constructor, but for the class of the link that it makes. TRL has no argument for that."""

    @wraps(base.__init__)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        with patch.object(module, "VLLMGeneration", _Generation):
            base.__init__(self, *args, **kwargs)
        if self.use_vllm:
            self.vllm_generation.trainer = self

    return construct


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """`trl.GRPOTrainer`, which sends its weights to vLLM with `publish`."""

    __init__ = _publishing(grpo_trainer, grpo_trainer.GRPOTrainer)


class RLOOTrainer(rloo_trainer.RLOOTrainer):
    """`trl.RLOOTrainer`, which sends its weights to vLLM with `publish`."""

    __init__ = _publishing(rloo_trainer, rloo_trainer.RLOOTrainer)
