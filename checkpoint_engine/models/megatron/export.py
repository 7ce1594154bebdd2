"""Trace the bridge's own export of one rank's shards. Nothing is sent, so a rank may do this without the others."""

import inspect
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from checkpoint_engine.errors import SourceError
from checkpoint_engine.models.conversions import Conversion
from checkpoint_engine.models.megatron.chunks import process_groups

_patching = threading.Lock()


def tasks_of(bridge: Any, chunks: list[Module], exclude: Sequence[str]) -> dict[str, Any]:
    """The bridge's conversion task for each of this rank's tensors, by the tensor's name in the whole model."""
    rules = bridge._model_bridge  # `get_conversion_tasks` uses it too, but refuses a bridge made from a config.
    patterns = tuple(pattern for name in exclude for pattern in (name, f"{name}.*"))
    options = {"exclude_param_patterns": patterns} if patterns and _knows_stages(bridge) else {}
    try:
        with _this_stage_alone(chunks):
            tasks = rules.build_conversion_tasks(bridge.hf_pretrained, chunks, **options)
    except ValueError as error:
        raise SourceError(
            f"the bridge cannot convert this model. If it has a module that the checkpoint lacks, such as a value "
            f"head, name that in exclude=. The bridge says: {error}"
        ) from error
    tasks = [task for task in tasks if task is not None and task.param_weight is not None]
    if not _knows_stages(bridge):
        tasks = [task for task in tasks if not any(fnmatchcase(task.param_name, pattern) for pattern in patterns)]
        tasks = [task for task in tasks if not rules._should_skip_mtp_duplicate_embedding_export(task, chunks)]
    return {task.global_param_name: task for task in tasks}


def traced(bridge: Any, chunks: list[Module], tasks: dict[str, Any]) -> Conversion:
    """Trace the bridge's export. Its inputs stand for this rank's shards, with their adapters merged already."""
    options = {"cpu": False, "show_progress": False, "merge_adapter_weights": False}
    options |= {"current_pp_stage_only": True} if _knows_stages(bridge) else {}

    def export(shards: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        # Told that a layer is adapted, the bridge would add "base_layer" to its name.
        dry = [
            replace(task, param_weight=shards[name], global_param_name=name.replace(".to_wrap.", "."))
            for name, task in tasks.items()
        ]
        with _this_stage_alone(chunks), nullcontext() if _knows_stages(bridge) else _without_stages():
            pairs = bridge.export_hf_weights(chunks, conversion_tasks=dry, **options)
            yield from pairs if _knows_stages(bridge) else _unpadded(pairs, dry, bridge)

    return Conversion(export, {name: task.param_weight for name, task in tasks.items()})


def _unpadded(pairs: Iterable[tuple[str, Tensor]], tasks: list[Any], bridge: Any) -> Iterator[tuple[str, Tensor]]:
    """Before 0.8, the bridge keeps the rows with which Megatron pads the vocabulary."""
    padded = (task for task in tasks if task.param_name.endswith(("word_embeddings.weight", "output_layer.weight")))
    names = {"lm_head.weight", *(str(task.mapping.hf_param) for task in padded)}  # A tied head has no task.
    rows = getattr(config_of(bridge).get_text_config(), "vocab_size", None)
    return ((name, tensor[:rows] if name in names else tensor) for name, tensor in pairs)


def config_of(bridge: Any) -> Any:
    """The model's config, as transformers has it."""
    return getattr(bridge.hf_pretrained, "config", bridge.hf_pretrained)


def _knows_stages(bridge: Any) -> bool:
    """Whether it can export one pipeline stage, as releases from 0.8 on can."""
    return "current_pp_stage_only" in inspect.signature(bridge.export_hf_weights).parameters


@contextmanager
def _this_stage_alone(chunks: list[Module]) -> Iterator[None]:
    """The bridge asks all pipeline stages for their parameters' names. On this thread, the others seem to have none."""
    thread, stages = threading.get_ident(), process_groups(chunks[0]).pp

    def exchange(gathered: list[Any], own: Any, *args: Any, **options: Any) -> None:
        if threading.get_ident() != thread:
            real(gathered, own, *args, **options)
        elif isinstance(own, list) and options == {"group": stages}:
            gathered[:] = [own if stage == stages.rank() else [] for stage in range(stages.size())]
        else:
            raise SourceError("this model's bridge exchanges objects as it exports: publish its export_hf_weights")

    with _patching:
        real = dist.all_gather_object
        with patch.object(dist, "all_gather_object", exchange):
            yield


def _without_stages() -> AbstractContextManager[object]:
    """Before 0.8, a rule broadcasts its tensor to all pipeline stages. On this thread, there seems to be only one."""
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

    thread, real = threading.get_ident(), MegatronParamMapping.pp_size.fget
    size = property(lambda rule: 1 if threading.get_ident() == thread else real(rule))
    return patch.object(MegatronParamMapping, "pp_size", size)
