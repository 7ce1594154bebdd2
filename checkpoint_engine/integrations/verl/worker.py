"""verl's colocated worker, with `publish` as its weight sync."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.fsdp import FSDPModule
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.engine_workers import ActorRolloutRefWorker

from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.integrations.verl.client import engine_of
from checkpoint_engine.integrations.verl.settings import publish_options, sends_adapter
from checkpoint_engine.models.tensors import model_tensors
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.update.report import Report


class PublishingWorker(ActorRolloutRefWorker):
    """A worker in which verl's own `update_weights` still decides when to wake, to offload and to send a LoRA base.

    Two of its steps are replaced: the training engine's export, which would gather, and the rollout's transfer.
    """

    _report: Report  # Of the last `publish`.

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)  # type: ignore[untyped-decorator]
    async def update_weights(self, global_steps: int | None = None, mode: str = "auto") -> Any:
        with (
            patch.object(self.actor.engine, "get_per_tensor_param", self._export),
            patch.object(self.rollout, "update_weights", self._transfer),
        ):
            return await super().update_weights(global_steps, mode="naive")  # That is verl's name for colocated.

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def sync_metrics(self) -> dict[str, float]:
        """The figures of the last sync. verl drops what a colocated `update_weights` returns."""
        return self._report.metrics()

    def _export(self, **_: Any) -> tuple[Any, dict[str, Any] | None]:
        """The sharded model. verl takes a second result other than None to mean that an adapter goes alone."""
        engine = self.actor.engine
        if self._needs_device():
            engine.to(get_device_name(), model=True, optimizer=False, grad=False)  # verl offloads it after the sync.
        get_torch_device().synchronize()  # verl loads and offloads without blocking, so copies may be under way.
        if self.config.actor.strategy == "megatron":
            return model_tensors(engine.module, convert=engine.bridge), None
        return engine.module, {} if sends_adapter(self.config) else None

    def _needs_device(self) -> bool:
        """Whether verl's own export would load an offloaded model. Doing the same needs no extra memory."""
        engine = self.actor.engine
        if isinstance(engine.module, FSDPModule):
            return hasattr(engine.module, "peft_config") and not engine._uses_fsdp2_cpu_offload_policy
        return True

    async def _transfer(
        self, source: Any, *, peft_config: dict[str, Any] | None, base_sync_done: bool, global_steps: int | None
    ) -> None:
        """Publish the whole model; or with a `peft_config`, its base until `base_sync_done` and then its adapter."""
        from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_NAME

        is_adapter = peft_config is not None and base_sync_done
        is_base = peft_config is not None and not base_sync_done
        with self.actor.engine.disable_adapter() if is_base else nullcontext():
            self._report = self._ps.publish(
                f"step-{global_steps}",
                source,
                self._engines,
                keep=0,  # verl ends the run if a sync fails, so a snapshot to roll back to would go unused.
                version=None if global_steps is None else str(global_steps),
                adapter=VLLM_LORA_NAME if is_adapter else None,
                **publish_options(self.config),
            )
        if self._engines:
            server = self.rollout.server_handle
            if is_adapter:
                await server.activate_adapter.remote()
            await server.clear_kv_cache.remote()
            if global_steps is not None:
                await server.set_global_steps.remote(global_steps)

    @cached_property
    def _engines(self) -> list[Engine]:
        """Only the first rank of each replica has a handle of its server."""
        return [engine_of(self.rollout.server_handle)] if self.rollout._ensure_server_handle() else []

    @cached_property
    def _ps(self) -> ParameterServer:
        device = f"cuda:{torch.cuda.current_device()}" if get_device_name() == "cuda" else "cpu"
        timeout = publish_options(self.config).get("timeout")
        return ParameterServer(rank=self.rank, world_size=self.world_size, device=device, timeout=timeout)
