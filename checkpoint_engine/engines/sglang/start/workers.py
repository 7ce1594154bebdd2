"""The schedulers' part in a start: before they report that they are ready, they have loaded a version or are paused."""

import logging
from collections.abc import Callable
from typing import Any

import torch.distributed
from sglang.srt.managers.io_struct import PauseGenerationReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_parallel

from checkpoint_engine import devices
from checkpoint_engine.base.http import redact
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.engines.failures import log_failure
from checkpoint_engine.engines.sglang.hooking import around
from checkpoint_engine.engines.sglang.start import is_started_by_us
from checkpoint_engine.engines.sglang.worker import Worker
from checkpoint_engine.engines.starting.loading import start_worker
from checkpoint_engine.engines.starting.meeting import Meeting, file_store, meeting_file
from checkpoint_engine.errors import WorkerError

logger = logging.getLogger(__name__)


@around(Scheduler, "__init__")
def _start_when_warm(original: Callable[..., None], scheduler: Any, server_args: Any, port_args: Any) -> None:
    original(scheduler, server_args, port_args)
    if not is_started_by_us():
        return
    worker = Worker.of(scheduler)
    if (label := _load(worker, port_args.instance_id)) is None:
        scheduler.pause_generation(PauseGenerationReqInput(mode="in_place"))
        worker.hold(was_paused=False)  # As if an update had paused it, so that the first to succeed resumes it.
        logger.info("The engine has no weights, and holds requests until its first update.")
    else:
        scheduler.record_weight_version_change(label)
        logger.info("The engine has started from version %s.", label)


def _load(worker: Worker, instance_id: str) -> str | None:
    """Returns the label of the version that the worker now holds, or None if only an update can bring one."""
    settings, device = Settings.read(), worker.device
    if not settings.metas:
        return None
    try:
        meeting = Meeting(_store(worker, instance_id), worker.position, worker.engine_size, settings.timeout_seconds)
        remote = devices.for_remote_worker(device.index)
        return start_worker(settings.metas, meeting, remote, worker.loader, worker.receiver.record)
    except Exception as error:
        log_failure(error)
        raise WorkerError(f"the engine cannot start from PS_METAS: {redact(str(error))}") from None
    finally:
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _store(worker: Worker, instance_id: str) -> Any:
    """Plain data-parallel replicas have no process group in common, but SGLang keeps them on one host."""
    if worker.engine_size == get_parallel().tp_size * get_parallel().pp_size:
        return torch.distributed.distributed_c10d._get_default_store()
    return file_store(meeting_file(instance_id), worker.engine_size)
