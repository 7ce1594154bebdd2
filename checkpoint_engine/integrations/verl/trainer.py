"""The trainer that `trainer.v1.trainer_mode=checkpoint_engine` chooses: verl's `sync`, with our worker and server."""

from typing import Any
from unittest.mock import patch

import ray
import verl
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker

from checkpoint_engine.integrations import require_release
from checkpoint_engine.integrations.verl.settings import NAME, require_supported
from checkpoint_engine.integrations.verl.worker import PublishingWorker


class PublishingTrainer(PPOTrainerSync):
    """verl's colocated, synchronous trainer, whose actors send their weights with `publish`."""

    def __init__(self, config: Any) -> None:
        require_release("verl", verl.__version__)
        settings = config.actor_rollout_ref
        require_supported(settings, omega_conf_to_dataclass(settings.model).hf_config)
        config.trainer.v1.trainer_mode = "sync"  # verl treats every other name as an asynchronous mode.
        super().__init__(config)

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role, worker in self.role_worker_mapping.items():
            if worker.__ray_actor_class__ is ActorRolloutRefWorker:
                self.role_worker_mapping[role] = ray.remote(PublishingWorker)

    def _setup(self) -> None:
        """verl has no setting for the class of its vLLM servers. Its replicas look that up as they are made."""
        from verl.workers.rollout.vllm_rollout import vllm_async_server  # Other trainers may run without vLLM.

        from checkpoint_engine.integrations.verl.server import Server

        with patch.object(vllm_async_server, "vLLMHttpServer", Server):
            super()._setup()

    def on_step_end(self) -> None:
        super().on_step_end()
        self._pending_sync_metrics = self.actor_rollout_wg.sync_metrics()[0]  # verl logs these with the step's own.


register_trainer(NAME)(PublishingTrainer)
