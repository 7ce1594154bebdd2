"""What a pause must know of vLLM's scheduler: which requests have begun, and which of those were preempted.

When the KV cache is full, the scheduler preempts a request and puts it back among those that have not begun. vLLM's
own drain admits none of them, so a preempted request would go on after the update, with the new weights.
"""

from typing import Any

from checkpoint_engine.engines.vllm.releases.lifecycle import OnePerWorker, after_each_call
from checkpoint_engine.errors import UsageError

_OTHER_PAUSES = "pass pause='keep' to let them go on with the new weights, or pause='abort' to end them"


def _has_begun(request: Any) -> bool:
    loads_kv = request.status.name == "WAITING_FOR_REMOTE_KVS"
    return bool(request.num_computed_tokens or request.num_preemptions or loads_kv) and not request.is_finished()


def count_begun(scheduler: Any) -> int:
    return sum(map(_has_begun, scheduler.requests.values()))


def require_none_begun(scheduler: Any) -> None:
    """Raise if requests are in flight in an engine that cannot finish them: it sleeps, or steps only when called."""
    if count := count_begun(scheduler):
        raise UsageError(
            f"{count} requests have begun, and the engine cannot wait for them, since it is asleep or steps "
            f"only within your calls: finish them, or {_OTHER_PAUSES}"
        )


def prefill_here(scheduler: Any) -> None:
    """Make the queued requests that another engine has prefilled compute their prompts again.

    That engine may have had the old weights, or have given their blocks to other requests during the pause. Only NIXL
    names a `remote_request_id`, and falls back in this way. A request that came without its images cannot be prefilled.
    """
    for request in scheduler.requests.values():
        transfer = request.kv_transfer_params or {}
        if transfer.get("do_remote_prefill") and transfer.get("remote_request_id"):
            lacking = (item.data is None or getattr(item, "is_metadata_only", False) for item in request.mm_features)
            transfer["do_remote_prefill"] = any(lacking)


class Drain:
    """While it `is_active`, a scheduler that holds back new requests still runs the preempted ones to their end.

    Those whose KV cache a connector is loading count as preempted: early releases do not wait for them either.
    """

    def __init__(self, scheduler: Any) -> None:
        self.is_active = False
        self._scheduler = scheduler
        self._schedule, self._count_unfinished = scheduler.schedule, scheduler.get_num_unfinished_requests
        scheduler.schedule = self._schedule_preempted
        scheduler.get_num_unfinished_requests = lambda: self._count_unfinished() or self._count_preempted()

    def _count_preempted(self) -> int:
        if not self.is_active or self._scheduler.pause_state.name != "PAUSED_NEW":
            return 0
        statuses = (request.status.name for request in self._scheduler.requests.values() if _has_begun(request))
        return sum(status in ("PREEMPTED", "WAITING", "WAITING_FOR_REMOTE_KVS") for status in statuses)

    def _schedule_preempted(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step as if unpaused, with the requests that have not begun taken out of the queues."""
        if not self._count_preempted():
            return self._schedule(*args, **kwargs)
        scheduler, paused = self._scheduler, self._scheduler.pause_state
        queues = [value for value in vars(scheduler).values() if isinstance(value, type(scheduler.waiting))]
        held = [(queue, [request for request in queue if not _has_begun(request)]) for queue in queues]
        for queue, requests in held:
            queue.remove_requests(requests)
        scheduler._pause_state = type(paused).UNPAUSED  # Its setter would log a line for each step.
        try:
            return self._schedule(*args, **kwargs)
        finally:
            scheduler._pause_state = paused
            for queue, requests in held:
                for request in requests:
                    queue.add_request(request)


class Preemptions(OnePerWorker):
    """The requests that are preempted now, as a worker learns from the steps that it is given.

    Where there can be no `Drain`, this lets the worker refuse a load that would give a sample two versions.
    """

    def __init__(self, worker: Any) -> None:
        self.forbidden = False  # The engine has been drained for a load, so none should be left.
        self._requests: set[str] = set()
        after_each_call(worker, "execute_model", self._stepped)

    def _stepped(self, scheduler_output: Any = None, *_: object, **__: object) -> None:
        self._requests.update(getattr(scheduler_output, "preempted_req_ids", None) or ())
        if self._requests:
            for name in ("num_scheduled_tokens", "finished_req_ids"):
                self._requests.difference_update(getattr(scheduler_output, name, ()))

    def require_allowed(self) -> None:
        if self.forbidden and self._requests:
            raise UsageError(
                f"{len(self._requests)} requests were preempted for lack of KV cache, and vLLM does not wait for "
                "those. This package's plug-in does, in a tested release, if VLLM_PLUGINS does not leave it out. "
                f"Otherwise {_OTHER_PAUSES}"
            )
