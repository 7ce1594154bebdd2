"""Megatron's list of model chunks: recognising it, seeing through its wrappers, and making its parameters current."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.models.unwrapping import loaded_class


def is_bridge(value: object) -> bool:
    return isinstance(value, loaded_class("megatron.bridge.models.conversion.auto_bridge", "AutoBridge"))


def are_chunks(value: object) -> bool:
    """Whether a value is a list of Megatron's modules. Its wrappers are such modules too."""
    chunk = loaded_class("megatron.core.transformer.module", "MegatronModule")
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, chunk) for item in value)


def refuse_bare_chunks(value: object) -> None:
    if are_chunks(value):
        raise UsageError(
            "model chunks have Megatron's own names and shards: pass model_tensors(chunks, convert=bridge), "
            "with the model's AutoBridge from Megatron-Bridge"
        )


def unwrapped(chunks: Sequence[Module]) -> list[Module]:
    from megatron.core.utils import unwrap_model

    if any(getattr(getattr(chunk, "ddp_config", None), "use_megatron_fsdp", False) for chunk in chunks):
        raise SourceError("Megatron-FSDP's shards cannot be read: publish bridge.export_hf_weights(chunks) instead")
    return list(unwrap_model(list(chunks)))


def process_groups(chunk: Module) -> Any:
    """The `ProcessGroupCollection` of an unwrapped chunk."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    own = getattr(getattr(chunk, "language_model", None) or chunk, "pg_collection", None)
    return own or ProcessGroupCollection.use_mpu_process_groups()


def finish_param_gather(chunks: Sequence[Any]) -> None:
    """With `overlap_param_gather`, a step updates only this rank's part of each parameter. Collective.

    The rest would come during the next forward pass. That pass still makes its own gather, since a step may come first.
    """
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            groups = [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]
            dispatched = [group.param_gather_dispatched for group in groups]
            with torch.no_grad():
                chunk.start_param_sync(force_sync=True)
            for group, before in zip(groups, dispatched, strict=True):
                group.param_gather_dispatched = before
