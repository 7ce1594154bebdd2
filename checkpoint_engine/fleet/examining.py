"""Wait until engines are up, and tell all ranks their statuses."""

import logging

from checkpoint_engine.base import wire
from checkpoint_engine.base.deadline import Deadline, timed_out
from checkpoint_engine.errors import PeerTimeoutError, RemoteError, UsageError, name_some
from checkpoint_engine.fleet import groups
from checkpoint_engine.fleet.controls import Trouble
from checkpoint_engine.fleet.engine import Engine, Status
from checkpoint_engine.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

BUSY_S = 2.0
"""However short `skip_after` is, an engine that is up has this long to answer."""
_RETRY_S = 0.25
_REMIND_S = 10.0


class _Examined(wire.Message):
    statuses: dict[str, Status]
    troubles: dict[str, Trouble]
    overdue: bool  # Whether the time to wait for absent engines is over, by the sender's clock.


def wait_until_up(fleet: Fleet, deadline: Deadline) -> None:
    """Examine the engines that have no status, until all have one or are skipped. Collective."""
    call, reminder = fleet.call, Deadline(0)
    least_s = _RETRY_S if fleet.options.skip_after is None else BUSY_S

    def examine(label: str, engine: Engine) -> Status:
        status = engine.status(max(deadline.left_s, least_s))
        engine.require_single(status, max(deadline.left_s, BUSY_S))
        return status

    while waiting := [k for k in fleet.given_by if k not in fleet.statuses and k not in fleet.skipped]:
        statuses, own = fleet.controls.run(call, fleet.spoken_for(waiting), examine)
        replies = call.exchange(_Examined(statuses=statuses, troubles=own, overdue=deadline.expired))
        fleet.statuses.update(item for reply in replies for item in reply.statuses.items())
        troubles = {label: trouble for reply in replies for label, trouble in reply.troubles.items()}
        if refusals := [f"{label}: {trouble.text}" for label, trouble in troubles.items() if not trouble.is_absence]:
            raise RemoteError("; ".join(refusals))
        if troubles and any(reply.overdue for reply in replies):
            _give_up(fleet, {label: trouble.text for label, trouble in troubles.items()}, deadline.seconds)
        elif troubles:
            if reminder.expired:
                reminder = Deadline(_REMIND_S)
                for label, trouble in own.items():
                    logger.warning("waiting up to %.0f s more for %s: %s", deadline.left_s, label, trouble.text)
            call.wait_in_progress(lambda rest=Deadline(_RETRY_S): rest.expired)  # type: ignore[misc]  # noqa: B008
    fleet.statuses = {label: fleet.statuses[label] for label in fleet.given_by if label not in fleet.skipped}


def require_lockstep_peers(fleet: Fleet, waited_s: float) -> None:
    """An engine cannot be updated without the replicas that step in lockstep with it.

    If one of them is skipped, the others are skipped too.
    """
    if not (alone := groups.lacking_peers(fleet.statuses)):
        return
    if not fleet.skipped:
        raise UsageError(
            f"{name_some(alone)}: {groups.LOCKSTEP}, and some of this engine's are not among the targets. Pass all of "
            "them in one call"
        )
    _give_up(fleet, dict.fromkeys(alone, f"{groups.LOCKSTEP}, and one of this engine's is missing"), waited_s)
    fleet.statuses = {label: status for label, status in fleet.statuses.items() if label not in alone}


def _give_up(fleet: Fleet, down: dict[str, str], waited_s: float) -> None:
    label, trouble = next(iter(down.items()))
    if fleet.options.skip_after is None:
        raise PeerTimeoutError(timed_out(f"{label} was not up", waited_s) + f": {trouble}")
    fleet.skipped |= down
    if len(fleet.skipped) == len(fleet.given_by):
        raise PeerTimeoutError(f"no engine was up within skip_after={waited_s:g} s; {label}: {trouble}")
    for label in fleet.spoken_for(down):
        logger.warning("leaving out %s, which was not up within %g s: %s", label, waited_s, down[label])
