"""Have an engine's workers connect as they would for an update, and learn which transport each would get.

A visit claims no worker's record and sends no control request, so a trainer may be updating the engine meanwhile.
"""

from contextlib import ExitStack, closing
from typing import NamedTuple

from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.fleet.engine import Engine
from checkpoint_engine.fleet.fleet import Fleet
from checkpoint_engine.fleet.history import History
from checkpoint_engine.fleet.opening import Opener
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.fleet.probing import probe
from checkpoint_engine.transports.base import Holders
from checkpoint_engine.update.rank.coordinator import Coordinator
from checkpoint_engine.update.rank.resources import Resources
from checkpoint_engine.update.rank.sessions import Sessions


class Visited(NamedTuple):
    """One worker."""

    device_id: str
    transport: str  # As a report names it.


def visit(resources: Resources, engine: Engine, in_background: bool, timeout: Timeout) -> list[Visited]:
    """For a rank alone. The transports are those of `publish`, or with `in_background` those of `publish_async`."""
    with ExitStack() as until_the_end, resources.cluster.call("visit", timeout) as call:
        until_the_end.callback(resources.transports.tend)
        sessions = until_the_end.enter_context(closing(Sessions(call, resources.listener)))
        coordinator, fleet = Coordinator(resources, sessions), Fleet(sessions, [engine], FleetOptions())
        opener = Opener(fleet, History(), may_pair=not in_background, operation="visit")
        fleet.meet([call.rank])
        probe(fleet, resources.transports, opener.open(), in_background)
        # On a GPU, `publish` delivers from the trainer's own tensors.
        holders = Holders([call.rank], borrowed=not (in_background or fleet.on_cpu))
        choices = resources.transports.choose(fleet.workers(fleet.living).placements, holders)
        visited = [
            Visited(
                session.device_id or call.members[call.rank].device_id,
                coordinator.transport_of(session, choices).reported_name,
            )
            for session in sessions.of_engines(fleet.living)
        ]
        fleet.close(fleet.living)
        call.barrier()
    return sorted(visited)
