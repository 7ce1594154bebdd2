"""Find out by which transports each remote worker can read from the ranks.

Only a trial can tell whether two GPUs or two RDMA cards reach each other. A worker remembers its results, so a steady
step takes no round for this.
"""

from collections.abc import Mapping, Sequence

from checkpoint_engine.base import wire
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.transports.base import Transport
from checkpoint_engine.transports.choosing import Transports
from checkpoint_engine.update.messages import Probe


class RemoteWorker(wire.Message):
    engine: str
    host: str
    device_id: str
    probed: dict[str, bool]  # As in `Called`.


class _Probed(wire.Message):
    workers: list[RemoteWorker]


def probe(fleet: Fleet, transports: Transports, workers: Sequence[RemoteWorker], in_background: bool) -> None:
    """Find which transports reach each remote worker, and record that in `fleet.reaches` and in the sessions.

    Collective. `workers` lists the remote workers of all ranks.
    """
    call, sessions = fleet.call, fleet.sessions
    own = {
        session: RemoteWorker(
            engine=session.ticket.engine or "", host=session.host, device_id=session.device_id, probed=called.probed
        )
        for session in sessions.of_engines({worker.engine for worker in workers})
        if (called := session.called) and not session.ticket.address.paired
    }

    def is_due(transport: Transport, worker: RemoteWorker) -> bool:
        is_new = transport.name not in worker.probed
        return is_new and transport.is_worth_probing(worker.host, worker.device_id, in_background)

    if due := [transport for transport in transports if any(is_due(transport, worker) for worker in workers)]:
        call.step = "probe"
        for transport in due:
            asked = [session for session, worker in own.items() if is_due(transport, worker)]
            for session in asked:
                session.send(Probe(transport=transport.name))
            reached = transport.probe(call, [*asked])
            for session in asked:
                own[session].probed[transport.name] = session in reached
        shared = call.share(_Probed(workers=list(own.values())))
        sessions.agree()
        fleet.require_any()
        workers = [worker for reply in shared.replies for worker in reply.workers]
    for session, worker in own.items():
        session.reaches, session.is_serving = _reaches(worker.probed), fleet.statuses[worker.engine].serving
    for worker in workers:
        fleet.reaches.setdefault(worker.engine, set()).add(_reaches(worker.probed))


def _reaches(probed: Mapping[str, bool]) -> tuple[str, ...]:
    return tuple(sorted(transport for transport, works in probed.items() if works))
