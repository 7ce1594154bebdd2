"""The start of an update of engines: pair their workers with ranks, and open the sessions."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import partial

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL
from checkpoint_engine.errors import Failure, FailureKind, Fault, name_some
from checkpoint_engine.fleet.engine import Engine, Handles, Status
from checkpoint_engine.fleet.examining import BUSY_S, require_lockstep_peers, wait_until_up
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.groups import lacking_peers
from checkpoint_engine.fleet.history import History
from checkpoint_engine.fleet.http_client import LOAD_BALANCER
from checkpoint_engine.fleet.pairing import pair
from checkpoint_engine.fleet.probing import RemoteWorker
from checkpoint_engine.update.address import Address, Operation
from checkpoint_engine.update.rank.session import Ticket
from checkpoint_engine.update.rank.sessions import NOT_TAKEN
from checkpoint_engine.update.record import Holding


class _Address(wire.Message):
    text: str | None


class _Worker(RemoteWorker):
    """A paired worker has no `device_id`, and is never probed."""

    rank: int
    paired: bool
    holding: Holding
    fitting: list[str]
    was_serving: bool


class _Opened(wire.Message):
    workers: list[_Worker]
    statuses: dict[str, Status]


class Opener:
    """Opens the sessions with all engines of an update. Its methods are collective.

    An engine whose workers are still connected from the last update is not examined again. If its sessions then cannot
    be opened, or other workers answer, all ranks start over and examine that engine again.
    """

    def __init__(self, fleet: Fleet, history: History, may_pair: bool, operation: Operation = "open") -> None:
        """Unless it `may_pair`, all workers are remote. `operation` is one of `OPENING`."""
        self._operation: Operation = operation
        self._fleet, self._sessions, self._history, self._may_pair = fleet, fleet.sessions, history, may_pair
        self._issue_paired_ticket()

    def _issue_paired_ticket(self) -> None:
        """Each rank makes an address before it knows whether it has a worker, so that sharing it takes no round."""
        self._paired = self._sessions.issue(paired=True) if self._may_pair else None
        self._addresses = self._fleet.call.share(_Address(text=self._paired.address.reveal() if self._paired else None))

    def open(self) -> list[RemoteWorker]:
        """Open the sessions of all engines, while they serve. Returns their remote workers."""
        fleet, history, call = self._fleet, self._history, self._fleet.call
        call.step, patience_s = "wait for engines", fleet.options.skip_after_s
        deadline = Deadline(call.timeout_s if patience_s is None else patience_s)
        remembered = {label: status for label in fleet.given_by if (status := history[label].status)}
        fleet.statuses = dict(remembered)

        def forget(labels: list[str]) -> None:
            history.forget_statuses(labels)
            for label in labels:
                del remembered[label], fleet.statuses[label]

        while True:
            wait_until_up(fleet, deadline)
            if doubtful := [label for label in lacking_peers(fleet.statuses) if label in remembered]:
                forget(doubtful)  # They may have restarted with their peers, and met those at another address.
                continue
            if self._operation == "open":  # A visit pauses nothing, so it may be to one replica alone.
                require_lockstep_peers(fleet, deadline.seconds)
            self._pair()
            workers = self._open_sessions(list(fleet.statuses), remembered, max(deadline.left_s, BUSY_S))
            if not (stale := [label for label in remembered if label in self._sessions.lost_by_all]):
                break
            forget(stale)
            self._start_over(self._sessions.tickets)
            self._issue_paired_ticket()
        self._conclude(self._by_engine(workers))
        fleet.waves()  # An impossible `rolling=` is refused now, before anything is copied.
        return [worker for worker in workers if not worker.paired and worker.engine in fleet.living]

    def _pair(self) -> None:
        """Decide which workers are served by ranks, and which rank speaks to each engine."""
        fleet, rank = self._fleet, self._fleet.call.rank
        fleet.ranks = {label: [] for label in fleet.statuses}
        if self._may_pair:
            self._locate()
            fleet.ranks = pair(fleet.statuses, fleet.given_by, fleet.devices)
        # A speaker must have a session with one of the engine's workers, to confirm each of its requests.
        for label, ranks in fleet.ranks.items():
            fleet.controls.speakers[label] = min(set(ranks) & set(fleet.given_by[label]) or fleet.given_by[label])
        texts = [reply.text for reply in self._addresses.replies]
        if fleet.spoken_for(fleet.statuses):
            fleet.addresses = {r: Address.parse(texts[r] or "") for ranks in fleet.ranks.values() for r in ranks}
        if self._paired:
            self._paired.engine = next((label for label, ranks in fleet.ranks.items() if rank in ranks), None)
        for label in fleet.spoken_for(fleet.statuses):
            if count := fleet.remote_workers(label):
                self._sessions.issue(paired=False, engine=label, workers=count)

    def _locate(self) -> None:
        """Ask workers where they are, if their engine's status leaves that open.

        Those that cannot reach their speaker's TCP address are still paired, since they may share a volume with a rank.
        """
        fleet, sessions = self._fleet, self._sessions
        labels = [
            label
            for label, status in fleet.statuses.items()
            if not status.located
            and len(status.device_ids) < status.workers
            and (status.device_ids or not fleet.on_cpu or label not in fleet.local)
        ]
        if not labels:
            return
        tickets = [sessions.issue(False, label, fleet.statuses[label].workers) for label in fleet.spoken_for(labels)]
        workers, hosts = self._open_sessions(labels, {}, 0), {member.host for member in fleet.call.members}
        for label in labels:
            where: dict[str, object] = {"located": True}
            if found := [worker for worker in workers if worker.engine == label and label in fleet.living]:
                gpus = sorted(worker.device_id for worker in found if not worker.device_id.startswith("CPU-"))
                elsewhere = hosts.isdisjoint(worker.host for worker in found) or not (fleet.on_cpu or gpus)
                where |= {"device_ids": gpus, "elsewhere": elsewhere}
            fleet.statuses[label] = fleet.statuses[label].model_copy(update=where)
        self._start_over(tickets)

    def _start_over(self, tickets: list[Ticket]) -> None:
        self._sessions.withdraw(tickets, "the rank has opened another session in place of this one")
        self._sessions.lost.clear()
        self._sessions.lost_by_all.clear()

    def _open_sessions(self, labels: list[str], remembered: Collection[str], remembered_s: float) -> list[_Worker]:
        """Open sessions with these engines. Those that fail go into `sessions.lost`.

        The `remembered` engines have `remembered_s` to answer.

        Statuses are refreshed, since another trainer can pause or resume an engine until its sessions are open.
        """
        fleet, sessions, call = self._fleet, self._sessions, self._fleet.call
        sessions.expendable = set(labels)
        # Workers on GPUs choose by device id, so an engine that does not tell its devices gets all ranks' addresses.
        targets = [] if fleet.on_cpu else [rank for label in labels for rank in fleet.ranks[label]]

        def request(label: str, handles: Handles, timeout_s: float, engine: Engine) -> Status:
            engine.call_workers(fleet.statuses[label], handles, timeout_s)
            return engine.refresh(fleet.statuses[label], timeout_s)

        requests: dict[str, tuple[Future[Status], Deadline]] = {}
        for label in fleet.spoken_for(labels):
            handles = fleet.handles(label, self._operation, () if fleet.remote_workers(label) else targets)
            deadline = Deadline(min(remembered_s, call.timeout_s) if label in remembered else call.timeout_s)
            requests[label] = fleet.controls.start(label, partial(request, label, handles, deadline.seconds)), deadline
            sessions.track(label, requests[label][0])
        if requests:
            call.wait_in_progress(
                lambda: all(requests[k][1].expired for k in sessions.requests_pending if k),
                lambda: name_some([label for label, (request, _) in requests.items() if not request.done()]),
            )
        for label in filter(None, sessions.requests_pending):
            self._lose(label, "timeout", timed_out("it did not answer", requests[label][1].seconds))
        for label in requests:
            # On GPUs, a paired worker may have called another rank than the one that it was thought to be beside.
            certain = [ticket for ticket in sessions.tickets_of([label]) if fleet.on_cpu or not ticket.address.paired]
            if any(len(ticket.sessions) < ticket.workers for ticket in certain):
                self._lose(label, "error", NOT_TAKEN)

        def in_trouble() -> bool:
            return sessions.lost.keys() != sessions.lost_by_all.keys()

        def own_report(unless_cut_short: bool) -> _Opened:
            def over(ticket: Ticket) -> bool:
                return ticket.is_open or (unless_cut_short and (in_trouble() or call.round_closed()))

            sessions.wait_for_each(sessions.tickets_of(labels), over, "it did not open a session", patient=True)
            statuses = {label: future.result() for label, (future, _) in requests.items() if label not in sessions.lost}
            return _Opened(workers=self._own_workers(labels), statuses=statuses)

        if (replies := call.exchange_unless(in_trouble, own_report(unless_cut_short=True))) is None:
            sessions.agree()
            shared = call.share(own_report(unless_cut_short=False))
            sessions.agree()
            replies = shared.replies
        fleet.statuses.update(item for reply in replies for item in reply.statuses.items())
        workers = [worker for reply in replies for worker in reply.workers]
        answering = {worker.holding.worker for worker in workers}
        for label in labels:
            if label in fleet.living and not answering.issuperset(fleet.statuses[label].worker_ids):
                cause = f"{label}: it has just restarted, or {LOAD_BALANCER}"
                sessions.learn_lost({label: Failure(fleet.controls.speakers[label], "rank", "error", call.step, cause)})
        return workers

    def _lose(self, label: str, kind: FailureKind, cause: str) -> None:
        call = self._fleet.call
        self._sessions.lose(label, Failure(call.rank, "worker", kind, call.step, f"{label}: {cause}"))

    def _own_workers(self, labels: list[str]) -> list[_Worker]:
        workers, numbered = [], list(self._fleet.given_by)
        for ticket in self._sessions.tickets_of(labels):
            for session in ticket.sessions:
                ticket.engine = numbered[session.engine_number]  # A worker on a GPU may have been paired wrongly.
                if called := session.called:
                    workers.append(
                        _Worker(
                            engine=ticket.engine,
                            rank=self._fleet.call.rank,
                            paired=ticket.address.paired,
                            host=session.host,
                            device_id=session.device_id,
                            holding=called.holding,
                            fitting=called.fitting,
                            probed=called.probed,
                            was_serving=called.was_serving,
                        )
                    )
        return workers

    def _by_engine(self, workers: list[_Worker]) -> dict[str, list[_Worker]]:
        """Raises if an engine was lost that the update cannot go on without."""
        fleet, sessions, by_engine = self._fleet, self._sessions, dict[str, list[_Worker]]()
        fleet.spare_remote_engines()
        if fatal := [failure for label, failure in sessions.lost.items() if label not in sessions.expendable]:
            raise Fault(fatal[0])
        fleet.require_any()
        for worker in workers:
            if worker.engine not in sessions.lost_by_all:
                by_engine.setdefault(worker.engine, []).append(worker)
        return by_engine

    def _conclude(self, by_engine: Mapping[str, list[_Worker]]) -> None:
        """Note what the workers hold."""
        fleet, sessions, history, changes = self._fleet, self._sessions, self._history, {}
        for label, found in by_engine.items():
            if {worker.rank for worker in found if worker.paired} != set(fleet.ranks[label]):
                fleet.ranks[label] = [worker.rank for worker in found if worker.paired]
            holdings = fleet.holdings[label] = [worker.holding for worker in found]
            fleet.fitting[label] = set.intersection(*(set(worker.fitting) for worker in found))
            status, served = fleet.statuses[label], history.restorer_of(label, [worker.content for worker in holdings])
            paused = status.paused and not any(worker.was_serving for worker in found)
            fleet.statuses[label] = status.model_copy(update={"version": _version(status, holdings), "paused": paused})
            changes[label] = {"status": status, "served": served}
            history.connected(label, [(session.identity, session.process) for session in sessions.of_engines([label])])
        history.change(changes)


def _version(status: Status, holdings: list[Holding]) -> str:
    """The version that an engine is to report while its weights stay as they are."""
    if not all(holding.is_whole for holding in holdings):
        return INCOMPLETE
    candidates = holdings[0].label, status.version  # A remembered status may have an old version.
    return next((version for version in candidates if version and version != INCOMPLETE), INITIAL)
