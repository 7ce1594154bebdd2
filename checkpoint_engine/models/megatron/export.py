"""Trace the bridge's own export of one rank's shards. Nothing is sent, so a rank may do this without the others."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.models.conversions import Conversion
from checkpoint_engine.models.megatron.chunks import process_groups

_patching = threading.Lock()


def tasks_of(bridge: Any, chunks: list[Module], exclude: Sequence[str]) -> dict[str, Any]:
    """The bridge's conversion task for each of this rank's tensors, by the tensor's name in the whole model."""
    if "current_pp_stage_only" not in inspect.signature(bridge.export_hf_weights).parameters:
        raise UsageError(
            "convert= needs Megatron-Bridge 0.8 or later: publish bridge.export_hf_weights(chunks) instead"
        )
    patterns = tuple(pattern for name in exclude for pattern in (name, f"{name}.*"))
    options = {"exclude_param_patterns": patterns} if patterns else {}
    try:
        with _this_stage_alone(process_groups(chunks[0]).pp):
            # `get_conversion_tasks` calls this too, but refuses a bridge that was made from a config.
            tasks = bridge._model_bridge.build_conversion_tasks(bridge.hf_pretrained, chunks, **options)
    except ValueError as error:
        raise SourceError(
            f"the bridge cannot convert this model. If it has a module that the checkpoint lacks, such as a value "
            f"head, name that in exclude=. The bridge says: {error}"
        ) from error
    return {task.global_param_name: task for task in tasks if task is not None and task.param_weight is not None}


def traced(bridge: Any, chunks: list[Module], tasks: dict[str, Any]) -> Conversion:
    """Its sources are the local shards, with their adapters merged already."""

    def export(shards: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        # Told that a layer is adapted, the bridge would add "base_layer" to its name.
        dry = [
            replace(task, param_weight=shards[name], global_param_name=name.replace(".to_wrap.", "."))
            for name, task in tasks.items()
        ]
        options = {"cpu": False, "show_progress": False, "merge_adapter_weights": False, "current_pp_stage_only": True}
        with _this_stage_alone(process_groups(chunks[0]).pp):
            yield from bridge.export_hf_weights(chunks, conversion_tasks=dry, **options)

    return Conversion(export, {name: task.param_weight for name, task in tasks.items()})


@contextmanager
def _this_stage_alone(stages: Any) -> Iterator[None]:
    """The bridge asks all pipeline stages for their parameters' names. On this thread, the others seem to have none."""
    thread = threading.get_ident()

    def exchange(gathered: list[Any], own: Any, group: Any = None, **options: Any) -> None:
        if threading.get_ident() != thread:
            real(gathered, own, group, **options)
        elif group is stages and isinstance(own, list):
            gathered[:] = [own if stage == stages.rank() else [] for stage in range(stages.size())]
        else:
            raise SourceError("this model's bridge exchanges objects as it exports: publish its export_hf_weights")

    with _patching:
        real, dist.all_gather_object = dist.all_gather_object, exchange  # type: ignore[assignment]
        try:
            yield
        finally:
            dist.all_gather_object = real
