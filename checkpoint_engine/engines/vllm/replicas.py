"""Where all workers of a starting vLLM engine meet, those of its data-parallel replicas too.

They have one process group, unless they are replicas of a dense model: each of those is told that it is alone. So the
process that launches them leaves a note in their config, with their number and a file to meet in.
"""

import secrets
from functools import wraps
from typing import Any

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.starting.meeting import Meeting, file_store, meeting_file
from checkpoint_engine.engines.vllm.contract import is_started_by_us
from checkpoint_engine.errors import UsageError

_REPLICAS, _FILE = "dense_replicas", "meeting_file"


def install(arguments_class: Any) -> None:
    create = arguments_class.create_engine_config

    @wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        if is_started_by_us(config) and Settings.read().metas and (replicas := _dense_replicas(config)) > 1:
            path = meeting_file(secrets.token_hex(16))
            config.load_config.model_loader_extra_config = {_REPLICAS: replicas, _FILE: path}
        return config

    arguments_class.create_engine_config = create_engine_config


def _dense_replicas(config: Any) -> int:
    """How many replicas without a common process group answer at this server's URL."""
    parallel = config.parallel_config
    if config.model_config.is_moe or parallel.distributed_executor_backend == "external_launcher":
        return 1
    has_url_per_host = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    replicas: int = parallel.data_parallel_size_local if has_url_per_host else parallel.data_parallel_size
    if replicas > 1 and (replicas > parallel.data_parallel_size_local or parallel.data_parallel_backend == "ray"):
        raise UsageError(
            "vLLM does not connect a dense model's data-parallel replicas on several hosts, so they could not agree on "
            "a version of PS_METAS: start a server on each host, or leave out PS_METAS"
        )
    return replicas


def meeting_of(config: Any, timeout_s: float) -> Meeting:
    """The meeting of all the engine's workers, as this process's worker joins it."""
    from vllm.distributed import get_world_group

    world, note = get_world_group(), config.load_config.model_loader_extra_config
    store, position, size = world.cpu_group.get_group_store(), world.rank_in_group, world.world_size
    if replicas := note.get(_REPLICAS):
        position += size * (config.parallel_config.data_parallel_index % replicas)
        size *= replicas
        store = file_store(note[_FILE], size)
    return Meeting(store, position, size, timeout_s)
