"""Where TRL's trainers sync their weights. TRL has three such places, and each has a mixin that calls `WeightSync`."""

import time
from functools import wraps
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from trl.generation import vllm_client, vllm_generation

from checkpoint_engine.integrations.trl.sync import WeightSync

# A mixin uses the attributes of the trainer that it is mixed into.
if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class Hooks(_Trainer):
    """What every trainer gets: a `WeightSync`, and its metrics in the training log."""

    _weight_sync: WeightSync

    def _install_hooks(self) -> None:
        """Runs after TRL's constructor, for hooks that are not methods of the trainer."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # The metrics of a sync for an evaluation wait for the next training step's entry.
            logs.update(self._weight_sync.take_metrics())
        super().log(logs, start_time)


class GenerationHooks(Hooks):
    """For the trainers that generate through a `VLLMGeneration`, which also syncs by itself after a sleep."""

    def _install_hooks(self) -> None:
        if self.use_vllm:
            self.vllm_generation.sync_weights = self._sync_generation

    def _sync_generation(self) -> None:
        generation = self.vllm_generation
        if generation.mode == "server":
            self._weight_sync.to_server(generation.vllm_client.base_url if self.accelerator.is_main_process else None)
            return
        if generation._llm_weights_sleeping:  # TRL wakes the KV cache when it needs that.
            vllm_generation.empty_cache()
            generation.llm.wake_up(tags=["weights"])
        self._weight_sync.to_colocated(generation.llm)
        generation._llm_weights_sleeping = False


class OnlineDPOHooks(Hooks):
    """For `OnlineDPOTrainer`, which holds its own client or `LLM`, and wakes that itself."""

    def _move_model_to_vllm(self) -> None:
        if self.vllm_mode == "server":
            self._weight_sync.to_server(self.vllm_client.base_url if self.accelerator.is_main_process else None)
        else:
            self._weight_sync.to_colocated(self.llm)

    def _generate_vllm_colocate(self, *args: Any, **kwargs: Any) -> Any:
        # vLLM discards its weights in the sleep after each batch. TRL syncs only once for each optimiser step, so with
        # gradient accumulation it would generate the step's later batches with no weights.
        if self.args.vllm_enable_sleep_mode:
            self._last_loaded_step = -1
        return super()._generate_vllm_colocate(*args, **kwargs)


class AsyncHooks(Hooks):
    """For the trainers whose rollouts go on during training. TRL's sync of an adapter alone stays as it is."""

    def _install_hooks(self) -> None:
        self.weight_transfer = None  # TRL then opens no NCCL group when training begins.

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended. `publish` pauses within the transfer."""
        is_main = self.accelerator.is_main_process
        if is_main and not self._weight_sync.syncs:
            self.vllm_client.wait_for_server_ready()
        self.accelerator.wait_for_everyone()
        barrier_ended = time.time()
        self._weight_sync.to_server(self.vllm_client.server_url if is_main else None, pause="keep")
        if is_main:  # The version rises only now, so that no rollout counts as newer than the weights that began it.
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
        return t0, barrier_ended, time.time()


def subclass_with(hooks: type[Hooks], base: Any, module: str) -> type:
    """A subclass of one of TRL's trainers that has the same name and arguments, and belongs to `module`."""

    @wraps(base.__init__)
    def construct(self: Hooks, *args: Any, **kwargs: Any) -> None:
        with patch.object(vllm_client.VLLMClient, "init_communicator"):  # That would open TRL's own NCCL group.
            base.__init__(self, *args, **kwargs)
        self._weight_sync = WeightSync(self)
        self._install_hooks()

    doc = f"TRL's `{base.__name__}`, which sends its weights to vLLM with `publish`."
    return type(base.__name__, (hooks, base), {"__init__": construct, "__doc__": doc, "__module__": module})
