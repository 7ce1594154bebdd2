"""Ask an engine's workers where they are, when its status leaves that open."""

from collections.abc import Sequence
from contextlib import closing

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.delivery.rank.remote_workers import Greeting, RemoteWorkers
from checkpoint_engine.delivery.rank.resources import Resources
from checkpoint_engine.update.req_func import Callers


class Whereabouts(wire.Message):
    """The fields of an engine's `Status` that say where its workers are."""

    device_ids: list[str]
    elsewhere: bool = False


class _Located(wire.Message):
    engines: dict[str, Whereabouts]


def locate(call: Call, resources: Resources, callers: Sequence[Callers]) -> dict[str, Whereabouts]:
    """Collective. An engine whose workers cannot reach its rank's listener is left out: they may yet share a volume."""
    hosts, found = {member.host for member in call.members}, dict[str, list[tuple[str, str]]]()
    with closing(RemoteWorkers(call, resources, callers, Greeting())) as remote:
        remote.request([])
        remote.admit()
        remote.await_requests(lambda: False)
        for worker in remote.served:
            found.setdefault(worker.group.callers.engine or "", []).append((worker.hello.host, worker.hello.device_id))
    own, ranks_on_gpus = {}, not call.members[0].device_id.startswith("CPU-")
    for engine, workers in found.items():
        gpus = sorted(device_id for _, device_id in workers if not device_id.startswith("CPU-"))
        elsewhere = hosts.isdisjoint(host for host, _ in workers) or (ranks_on_gpus and not gpus)
        own[engine] = Whereabouts(device_ids=gpus, elsewhere=elsewhere)
    replies = call.exchange(_Located(engines=own))
    return {engine: whereabouts for reply in replies for engine, whereabouts in reply.engines.items()}
