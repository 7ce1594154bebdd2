"""One call of `update` on one rank, from agreeing on its terms to agreeing on its outcome."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.messages import Verdict
from checkpoint_engine.delivery import messages
from checkpoint_engine.delivery.address import Address
from checkpoint_engine.delivery.rank.channel import Channel
from checkpoint_engine.delivery.rank.options import UpdateOptions
from checkpoint_engine.delivery.rank.passes import Outcome, Pass, Terms
from checkpoint_engine.delivery.rank.req_func import Paths, ReqFunc, ReqFuncThread, require_callable, run_to_end
from checkpoint_engine.delivery.rank.resources import STOP_S, Resources
from checkpoint_engine.delivery.report import Report
from checkpoint_engine.errors import RemoteError, UsageError, WorkerState, require_same_terms
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.registry.manifest import Gathered

HEADLINE = "Failed to update weights due to remote errors"

_STRAGGLERS_S = 5.0  # How long a further pass waits for the workers that have not called again.


class _Begin(wire.Message):
    terms: dict[str, str]
    address: str
    in_reach: bool
    borrowed: bool


class _Present(wire.Message):
    present: bool


def deliver(resources: Resources, find: Callable[[], Gathered], req_func: ReqFunc, options: UpdateOptions) -> Report:
    """One whole update, as a collective call. If `find` raises on a rank, the call fails on all."""
    return _run(resources, find, req_func, options)[0]


def survey(resources: Resources, gathered: Gathered, req_func: ReqFunc, options: UpdateOptions) -> list[Fp8Tensors]:
    """The same with `options.survey`, for the workers' answers."""
    return _run(resources, lambda: gathered, req_func, options)[1].fp8


def _run(
    resources: Resources, find: Callable[[], Gathered], req_func: ReqFunc, options: UpdateOptions
) -> "tuple[Report, Update]":
    with (
        closing(Update(resources)) as update,
        resources.cluster.call("update", options.timeout, HEADLINE, update) as call,
    ):
        return update.run(call, find(), req_func, options.checked(resources.cluster.world_size)), update


class Update:
    """The state of one update: its socket, its `req_func` and its passes. After a failure it tells the worker."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._cleanup = ExitStack()
        self._targets: tuple[int, ...] = ()
        self._dry_run = False
        self._channel: Channel | None = None
        self._request: ReqFuncThread | None = None
        self._pass: Pass | None = None
        self._outcomes: list[list[Outcome]] = []  # For each pass, each rank's.
        self._missing: dict[str, None] = {}
        self._ignored: tuple[str, ...] = ()  # In every pass.
        self.fp8: list[Fp8Tensors] = []
        self._served: set[int] = set()  # Ranks whose workers have been through a whole pass.

    def run(self, call: Call, gathered: Gathered, req_func: ReqFunc, options: UpdateOptions) -> Report:
        start = time.perf_counter()
        terms, paths = self._begin(call, gathered, req_func, options)
        call.step = "connect"
        if channel := self._channel:
            self._request = ReqFuncThread(call, partial(self._ask, req_func, paths, options.engine), channel.tick)
            call.watch(self._request)
            call.wait(lambda: channel.waiting, ("worker", "none connected to the address given to req_func"))
            channel.answer()
        self._serve(call, terms, self._targets, start)
        while self._called_again(call):
            called = time.perf_counter()
            if present := self._wait_for_stragglers(call):
                self._serve(call, terms, present, called)
        report = _report(terms, self._outcomes, time.perf_counter() - start)
        return replace(report, missing=tuple(self._missing), ignored=self._ignored)

    def _ask(self, req_func: ReqFunc, paths: Paths, engine: str | None) -> None:
        self._resources.in_req_func.set(True)
        run_to_end(req_func, paths)
        if engine is not None and self._resources.cluster.rank not in self._served:
            raise RemoteError(f"{engine} answered, but its worker did not take the update: see its log")

    def _begin(self, call: Call, gathered: Gathered, req_func: ReqFunc, options: UpdateOptions) -> tuple[Terms, Paths]:
        resources, members, settings, manifest = self._resources, call.members, call.settings, gathered.manifest
        self._dry_run = options.dry_run
        self._targets, selected = options.targets, options.selected(manifest.layout.catalogue)
        self._cleanup.enter_context(gathered.lease())
        address, in_reach = Address.new(resources.server_id, None, call.timeout_s), True
        if call.rank in self._targets:
            require_callable(req_func)
            self._channel = Channel(call, resources.cluster.context, resources.server_id, settings.socket_dir)
            self._cleanup.callback(self._channel.close)
            call.watch(self._channel)
            address = self._channel.address
            in_reach = not any(ref.owner in resources.out_of_reach for ref in manifest.segments)

        terms = {
            "the checkpoint's name": manifest.name,
            "the checkpoint's version": manifest.version,
            **options.terms(),
            "PS_ROUTE": settings.route,
        }
        borrowed = gathered.borrowed is not None
        replies = call.exchange(_Begin(terms=terms, address=address.reveal(), in_reach=in_reach, borrowed=borrowed))
        require_same_terms([reply.terms for reply in replies])
        possible = resources.device.torch_device.type == "cpu" and all(reply.in_reach for reply in replies)
        if settings.route == "direct" and not possible:
            raise UsageError("PS_ROUTE=direct needs the CPU, and all ranks on one host, in one PID namespace")
        direct = possible and settings.route != "streamed" and not any(reply.borrowed for reply in replies)
        paths = [(member.device_id, reply.address) for member, reply in zip(members, replies, strict=True)]
        return Terms(gathered, selected, options, direct), paths

    def _serve(self, call: Call, terms: Terms, targets: tuple[int, ...], since: float) -> None:
        channel = self._channel if call.rank in targets else None
        if channel and channel.worker:
            self._resources.rings.sweep(channel.worker.hello.process)
        self._pass = Pass(call, self._resources, terms, targets, channel)

        def dismiss() -> None:
            self._served.update(targets)
            if channel:
                channel.dismiss()

        if terms.options.dry_run:
            self._pass.dry_run(dismiss)
        else:
            self._outcomes.append(self._pass.run(since))
        done, self._pass = self._pass, None
        if not terms.options.dry_run:
            dismiss()
        self.fp8 += done.fp8
        self._missing.update(dict.fromkeys(done.missing))
        self._ignored = (
            done.ignored if len(self._outcomes) < 2 else tuple(filter(set(done.ignored).__contains__, self._ignored))
        )

    def _called_again(self, call: Call) -> bool:
        """False once every rank's `req_func` has returned; true as soon as any worker calls again."""
        call.step = "req_func"
        channel, request = self._channel, self._request

        def returned() -> bool:
            if request is None:
                return True
            ended = request.returned
            request.listen()
            return ended

        return call.finish_or_repeat(
            returned, lambda: bool(channel and channel.waiting), ("req_func", "it did not return")
        )

    def _wait_for_stragglers(self, call: Call) -> tuple[int, ...]:
        call.step = "connect"
        patience = Deadline(min(_STRAGGLERS_S, call.timeout_s / 2))
        if channel := self._channel:
            call.wait(lambda: channel.waiting or patience.expired)
            channel.answer()
        replies = call.exchange(_Present(present=bool(channel and channel.worker)))
        return tuple(rank for rank, reply in enumerate(replies) if reply.present)

    def worker_state(self) -> WorkerState | None:
        rank = self._resources.cluster.rank
        if rank not in self._targets:
            return None
        if self._pass and rank in self._pass.targets and self._pass.own_state != "untouched":
            return self._pass.own_state
        return self._state_between_passes(rank, calling=bool(self._channel and self._channel.worker))

    def _state_between_passes(self, rank: int, calling: bool) -> WorkerState:
        """A worker that has called for a further pass lacks what that would bring."""
        return "untouched" if rank not in self._served else "partly written" if calling else "complete"

    def failed(self, call: Call, verdict: Verdict, stuck: "list[Future[Any]]") -> Verdict:
        in_pass = self._pass.targets if self._pass else ()
        presumed = {rank: self._state_between_passes(rank, rank in in_pass) for rank in self._targets}
        if self._pass and self._pass.may_have_started:
            presumed.update(dict.fromkeys(in_pass, "partly written"))
        if self._dry_run:
            presumed, verdict = {}, verdict.model_copy(update={"workers": dict.fromkeys(self._targets, "untouched")})
        verdict = verdict.model_copy(update={"workers": {**presumed, **verdict.workers}})
        channel, request, holder = self._channel, self._request, None
        if channel:
            channel.abort(messages.Abort(failures=verdict.failures, workers=verdict.workers))
            # Stay a moment, for a worker that is just calling to learn the cause and for the others to leave.
            moment = Deadline(STOP_S)
            while not moment.expired:
                told = channel.worker or channel.waiting or self._served
                if channel.worker_left() and (request is None or (request.returned and told)):
                    break
                call.sleep(0.005)
            if channel.worker and not channel.worker_left():
                holder = channel.worker.hello.process
        self._resources.rings.abandon(stuck + self._resources.copier.stop(call.timeout_s), holder)
        return verdict

    def close(self) -> None:
        self._cleanup.close()
        if self._request:
            self._request.join()


def _report(terms: Terms, passes: list[list[Outcome]], seconds: float) -> Report:
    manifest, route = terms.gathered.manifest, "direct" if terms.direct else "streamed"
    if not passes:
        return Report(manifest.name, manifest.version, route, seconds, manifest.layout.catalogue.total_bytes)
    outcomes = [outcome for of_pass in passes for outcome in of_pass]
    workers = tuple(outcome.worker for outcome in outcomes if outcome.worker)
    stages = {
        stage: sum(max(outcome.stages[stage] for outcome in of_pass) for of_pass in passes)
        for stage in outcomes[0].stages
    }
    return Report(
        name=manifest.name,
        version=manifest.version,
        route=route,
        seconds=seconds,
        pause_seconds=seconds,
        total_bytes=manifest.layout.catalogue.total_bytes,
        delivered_bytes=sum(worker.delivered_bytes for worker in workers),
        network_bytes=sum(outcome.network_bytes for outcome in outcomes),
        ring_bytes=max(outcome.ring_bytes for outcome in outcomes),
        stages=stages,
        workers=workers,
        spans={rank: [span for of_pass in passes for span in of_pass[rank].spans] for rank in range(len(passes[0]))},
    )
