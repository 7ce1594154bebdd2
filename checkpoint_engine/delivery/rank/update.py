"""One call of `update` on one rank, from agreeing on its terms to agreeing on its outcome."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.messages import Verdict
from checkpoint_engine.delivery.rank.channel import Channel
from checkpoint_engine.delivery.rank.passes import Outcome, Pass, Terms
from checkpoint_engine.delivery.rank.remote_pass import RemotePass, Tally
from checkpoint_engine.delivery.rank.remote_workers import Greeting, RemoteWorkers
from checkpoint_engine.delivery.rank.resources import STOP_S, Resources
from checkpoint_engine.errors import Fault, RemoteError, UsageError, WorkerState, require_same_terms
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.registry.manifest import Gathered
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.options import UpdateOptions
from checkpoint_engine.update.report import Report, common
from checkpoint_engine.update.req_func import (
    Callers,
    Paths,
    ReqFunc,
    ReqFuncThread,
    require_callable,
    run_to_end,
)

HEADLINE = "Failed to update weights due to remote errors"

_STRAGGLERS_S = 5.0  # How long a further pass waits for the workers that have not called again.


class _Begin(wire.Message):
    terms: dict[str, str]
    address: str
    in_reach: bool
    borrowed: bool
    remote: int  # How many requests for remote workers it makes.
    serial: int


class _Present(wire.Message):
    present: bool


class _Concluded(wire.Message):
    tally: Tally


class Delivered(NamedTuple):
    report: Report
    fp8: list[Fp8Tensors]  # The workers' answers to a survey.
    remote: Tally


def deliver(
    resources: Resources, find: Callable[[], Gathered], req_func: ReqFunc | None, options: UpdateOptions
) -> Delivered:
    """One whole update, as a collective call. If `find` raises on a rank, the call fails on all.

    With `options.all_remote`, a `req_func` is given tickets; and there need be none, if `options.callers` bring all.
    """
    with (
        closing(Update(resources)) as update,
        resources.cluster.call("update", options.timeout, HEADLINE, update) as call,
    ):
        return update.run(call, find(), req_func, options.checked(resources.cluster.world_size))


class Update:
    """The state of one update: its sockets, its requests and its passes. After a failure it tells the workers."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._cleanup = ExitStack()
        self._targets: tuple[int, ...] = ()  # The ranks that serve a worker themselves.
        self._speakers: dict[int, int] = {}  # Those that have remote workers, and how many requests for them.
        self._dry_run = False
        self._channel: Channel | None = None
        self._remote: RemoteWorkers | None = None  # On all ranks, if any is a speaker.
        self._metas: Metas | None = None
        self._serial = 0
        self._remote_written = False  # In an earlier pass.
        self._tally = Tally()
        self._request: ReqFuncThread | None = None
        self._pass: Pass | None = None
        self._outcomes: list[list[Outcome]] = []  # For each pass, each rank's.
        self._missing: dict[str, None] = {}
        self._ignored: list[tuple[str, ...]] = []  # For each pass.
        self._fp8: list[Fp8Tensors] = []
        self._served: set[int] = set()  # Ranks whose workers have been through a whole pass.

    def run(self, call: Call, gathered: Gathered, req_func: ReqFunc | None, options: UpdateOptions) -> Delivered:
        start = time.perf_counter()
        terms, paths = self._begin(call, gathered, req_func, options)
        call.step = "connect"
        if self._remote:
            self._remote.request(paths)
        if (channel := self._channel) and req_func:
            self._request = ReqFuncThread(call, partial(self._ask, req_func, options.engine, paths), channel.tick)
            call.watch(self._request)
            call.wait(lambda: channel.waiting, ("worker", "none connected to the address given to req_func"))
            channel.answer()
        if self._remote:
            self._remote.admit()
        self._serve(call, terms, self._targets, start)
        while self._called_again(call):
            called = time.perf_counter()
            present = self._wait_for_stragglers(call)
            if present or self._remote:
                self._serve(call, terms, present, called)
        tally = self._conclude(call, options)
        report = _report(terms, self._outcomes, time.perf_counter() - start)
        report = replace(
            report,
            route=report.route if self._targets else "remote",
            network_bytes=report.network_bytes + tally.network_bytes,
            missing=tuple(self._missing),
            ignored=common(self._ignored),
        )
        return Delivered(report, self._fp8, tally)

    def _ask(self, req_func: ReqFunc, engine: str | None, paths: Paths) -> None:
        self._resources.in_req_func.set(True)
        run_to_end(req_func, paths)
        if engine is not None and self._resources.cluster.rank not in self._served:
            raise RemoteError(f"{engine} answered, but its worker did not take the update: see its log")

    def _begin(
        self, call: Call, gathered: Gathered, req_func: ReqFunc | None, options: UpdateOptions
    ) -> tuple[Terms, Paths]:
        resources, members, settings, manifest = self._resources, call.members, call.settings, gathered.manifest
        self._dry_run, self._targets = options.dry_run, () if options.all_remote else options.targets
        terms = Terms(gathered, options.selected(manifest.layout.catalogue), options, direct=False)
        self._cleanup.enter_context(gathered.lease())
        address, in_reach = Address.new(resources.server_id, None, call.timeout_s).reveal(), True
        if call.rank in self._targets:
            require_callable(req_func)
            self._channel = Channel(call, resources.cluster.context, resources.server_id, settings.socket_dir)
            self._cleanup.callback(self._channel.close)
            call.watch(self._channel)
            address = self._channel.address.reveal()
            in_reach = not any(ref.owner in resources.out_of_reach for ref in manifest.segments)
        callers = options.callers
        if as_ticket := options.all_remote and req_func is not None and call.rank in options.targets:
            callers = (Callers(None, 1, lambda paths, _: self._ask(req_func, None, paths)),)
        greeting = Greeting(terms.contents, replies=1 + options.stage if options.dry_run else -1)
        remote = self._cleanup.enter_context(closing(RemoteWorkers(call, resources, callers, greeting)))

        own = _Begin(
            terms={
                "the checkpoint's name": manifest.name,
                "the checkpoint's version": manifest.version,
                **options.terms(),
                "PS_ROUTE": settings.route,
            },
            address=remote.tickets[0] if as_ticket else address,
            in_reach=in_reach,
            borrowed=gathered.borrowed is not None,
            remote=len(callers),
            serial=resources.serial_of(manifest),
        )
        replies = call.exchange(own)
        require_same_terms([reply.terms for reply in replies])
        self._speakers = {rank: reply.remote for rank, reply in enumerate(replies) if reply.remote}
        if self._speakers:
            self._remote, self._serial = remote, replies[0].serial
            if options.stage or not options.dry_run:
                self._metas = self._cleanup.enter_context(resources.listener.replicator.serving(call, gathered))
        possible = resources.device.torch_device.type == "cpu" and all(reply.in_reach for reply in replies)
        if settings.route == "direct" and not possible:
            raise UsageError("PS_ROUTE=direct needs the CPU, and all ranks on one host, in one PID namespace")
        direct = possible and settings.route != "streamed" and not any(reply.borrowed for reply in replies)
        paths = [(member.device_id, reply.address) for member, reply in zip(members, replies, strict=True)]
        return replace(terms, direct=direct), paths

    def _serve(self, call: Call, terms: Terms, targets: tuple[int, ...], since: float) -> None:
        channel, manifest, remote = self._channel if call.rank in targets else None, terms.gathered.manifest, None
        if channel and channel.worker:
            self._resources.rings.sweep(channel.worker.hello.process)
        if self._remote:
            verify = terms.options.verify
            remote = RemotePass(call, self._remote, manifest, self._metas, self._serial, verify, self._tally)
        self._pass = Pass(call, self._resources, terms, targets, channel, remote)

        def dismiss() -> None:
            self._served.update(targets)
            if channel:
                channel.dismiss()

        if terms.options.dry_run:
            self._pass.dry_run(dismiss)
        else:
            self._outcomes.append(self._pass.run(since))
            self._ignored.append(self._pass.ignored)
        done, self._pass = self._pass, None
        if not terms.options.dry_run:
            dismiss()
        if remote:
            remote.workers.dismiss()
            self._remote_written |= remote.started
        self._fp8 += done.fp8
        self._missing.update(dict.fromkeys(done.missing))

    def _called_again(self, call: Call) -> bool:
        """False once every rank's requests have returned; true as soon as any worker calls again."""
        call.step = "req_func"
        channel, request, remote = self._channel, self._request, self._remote

        def returned() -> bool:
            ended = request is None or request.returned
            if request:
                request.listen()
            return ended and (remote is None or remote.returned)

        def repeat() -> bool:
            return bool((channel and channel.waiting) or (remote and remote.waiting))

        if remote:
            remote.await_requests(lambda: repeat() or call.round_closed())
        return call.finish_or_repeat(returned, repeat, ("req_func", "it did not return"))

    def _wait_for_stragglers(self, call: Call) -> tuple[int, ...]:
        call.step = "connect"
        patience = Deadline(min(_STRAGGLERS_S, call.timeout_s / 2))
        if channel := self._channel:
            call.wait(lambda: channel.waiting or patience.expired)
            channel.answer()
        if self._remote:
            self._remote.admit(patience)
        replies = call.exchange(_Present(present=bool(channel and channel.worker)))
        return tuple(rank for rank, reply in enumerate(replies) if reply.present)

    def _conclude(self, call: Call, options: UpdateOptions) -> Tally:
        """Of all ranks' remote workers. Raises if no engine is left."""
        if self._remote is None:
            return self._tally
        self._remote.listen()
        tallies = [
            reply.tally for reply in call.exchange(_Concluded(tally=replace(self._tally, lost=self._remote.lost)))
        ]
        lost = {engine: failure for tally in tallies for engine, failure in tally.lost.items()}
        if not (self._targets or options.has_others) and len(lost) == sum(self._speakers.values()):
            raise Fault(next(iter(lost.values())))
        worth_staging = {engine for tally in tallies for engine in tally.worth_staging}
        return Tally(sum(tally.network_bytes for tally in tallies), worth_staging, lost)

    def worker_state(self) -> WorkerState | None:
        rank = self._resources.cluster.rank
        if rank not in self._targets and rank not in self._speakers:
            return None
        if self._pass and self._pass.own_state != "untouched":
            return self._pass.own_state
        if remote := self._remote_written and self._remote:
            return "partly written" if remote.served or remote.lost else "complete"
        return self._state_between_passes(rank, calling=bool(self._channel and self._channel.worker))

    def _state_between_passes(self, rank: int, calling: bool) -> WorkerState:
        """A worker that has called for a further pass lacks what that would bring."""
        return "untouched" if rank not in self._served else "partly written" if calling else "complete"

    def failed(self, call: Call, verdict: Verdict, stuck: "list[Future[Any]]") -> Verdict:
        answering = (*self._targets, *self._speakers)
        in_pass = (*self._pass.targets, *self._speakers) if self._pass else ()
        presumed = {rank: self._state_between_passes(rank, rank in in_pass) for rank in answering}
        presumed.update(dict.fromkeys(self._speakers if self._outcomes else (), "partly written"))
        if self._pass and self._pass.may_have_started:
            presumed.update(dict.fromkeys(in_pass, "partly written"))
        if self._dry_run:
            presumed, verdict = {}, verdict.model_copy(update={"workers": dict.fromkeys(answering, "untouched")})
        verdict = verdict.model_copy(update={"workers": {**presumed, **verdict.workers}})
        if remote := self._remote:
            remote.abort(messages.Abort(failures=verdict.failures, workers=verdict.workers))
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
        # An assembly may be waiting for a transfer that is stuck, so it is given only a moment.
        stuck = [*stuck, *self._resources.copier.stop(call.timeout_s), *self._resources.assembler.stop(STOP_S)]
        self._resources.rings.abandon(stuck, holder)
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
    workers = tuple(worker for outcome in outcomes for worker in outcome.workers)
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
