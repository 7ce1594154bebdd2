"""The weight sync that all of TRL's trainers share: one `publish` of the trainer's model."""

from collections import defaultdict
from functools import cached_property
from statistics import fmean
from typing import Any

from torch.distributed.tensor import DTensor
from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration

from checkpoint_engine.engines.contract import Pause
from checkpoint_engine.fleet.vllm.engine import VllmEngine
from checkpoint_engine.models.rules import in_files_order
from checkpoint_engine.ps import ParameterServer


class _Dequantiser(VLLMGeneration):
    """TRL's code that gathers a 4-bit model, dequantises it and merges its adapters. It has no engine."""

    def _init_vllm(self) -> None:
        """Starts no vLLM and connects to none."""


class WeightSync:
    """Sends a trainer's weights to its vLLM. Every process of the trainer makes the same calls."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unwrapped = trainer.model  # FSDP1 replaces `trainer.model` with a wrapper when training begins.
        self.syncs = 0  # How many have been tried.
        self._unlogged: defaultdict[str, list[float]] = defaultdict(list)
        self._ps: ParameterServer | None = None

    def to_server(self, url: str | None, pause: Pause = "wait") -> None:
        """Updates a vLLM server. Only the main process knows its URL, and the others pass None."""
        self._publish([VllmEngine(url, pause=pause)] if url else [], colocated=False)

    def to_colocated(self, llm: Any) -> None:
        """Updates the `LLM` in this process. Its weights must be awake."""
        self._publish([VllmEngine(llm)], colocated=True)

    def take_metrics(self) -> dict[str, float]:
        """The mean of each of `report.metrics()` over the syncs since the last call."""
        means = {name: fmean(values) for name, values in self._unlogged.items()}
        self._unlogged.clear()
        return means

    def _publish(self, engines: list[VllmEngine], colocated: bool) -> None:
        self._ps = self._ps or self._parameter_server(colocated)
        self.syncs += 1
        quantised = getattr(self._unwrapped, "is_loaded_in_4bit", False)
        report = self._ps.publish(
            f"sync-{self.syncs}",
            self._dequantised() if quantised else self._trainer.model,
            engines,
            keep=0 if colocated else 2,
            version=str(self._trainer.state.global_step),
            replicated=quantised or not self._sharded,
        )
        for name, value in report.metrics().items():
            self._unlogged[name].append(value)

    def _parameter_server(self, colocated: bool) -> ParameterServer:
        accelerator = self._trainer.accelerator
        if colocated and not self._sharded:  # Each process has all that its own worker needs.
            return ParameterServer(rank=0, world_size=1, device=accelerator.device)
        rank, world_size = accelerator.process_index, accelerator.num_processes
        return ParameterServer(rank=rank, world_size=world_size, device=accelerator.device)

    @cached_property
    def _sharded(self) -> bool:
        backend, parameters = DistributedBackend(self._trainer.accelerator), self._trainer.model.parameters()
        return bool(backend.is_fsdp or backend.is_zero3) or any(isinstance(p, DTensor) for p in parameters)

    def _dequantised(self) -> Any:
        """Only TRL can merge adapters into a 4-bit base."""
        model = self._unwrapped
        tensors = _Dequantiser(model, self._trainer.accelerator, processing_class=None)._iter_named_params()
        return in_files_order(model.get_base_model() if hasattr(model, "get_base_model") else model, tensors)
