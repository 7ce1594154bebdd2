"""What the ranks know of all remote workers, so that each can be told whom to share a mirror with and fetch from."""

from collections.abc import Iterable

from checkpoint_engine.base.lru import Recent
from checkpoint_engine.transports.zmq.messages import Company, Introduction, MirrorRef

_REMEMBERED_WORKERS = 4096

_Endpoints = dict[str, dict[str, str]]  # By the blocks that workers need, and then by host.


class Meeting:
    """The workers of one fetch, and those of earlier ones."""

    def __init__(self, present: list[Introduction], earlier: list[Introduction], known: list[Introduction]) -> None:
        self._fetching, self._holding = _endpoints(present), _endpoints(earlier)
        self._crowd = sum(worker.mirror is not None for worker in present)
        self._mirrors: dict[tuple[str, str], list[MirrorRef]] = {}
        for ref in sorted((worker.mirror for worker in known if worker.mirror), key=lambda ref: (ref.born, ref.key)):
            self._mirrors.setdefault((ref.holder.host, ref.cells), []).append(ref)

    def company_of(self, worker: Introduction) -> Company:
        if worker.mirror is None:
            return Company()
        host = worker.mirror.holder.host

        def elsewhere(endpoints: _Endpoints) -> dict[str, str]:
            found = endpoints.get(worker.blocks, {}) if worker.endpoint else {}
            return {other: endpoint for other, endpoint in found.items() if other != host}

        mirrors = self._mirrors.get((host, worker.mirror.cells), [])
        return Company(
            crowd=self._crowd, mirrors=mirrors, fetching=elsewhere(self._fetching), holding=elsewhere(self._holding)
        )


class Directory:
    """Each worker's last introduction for each layout. Dead workers stay listed, so connecting to one may fail."""

    def __init__(self) -> None:
        self._known: Recent[tuple[str, str], tuple[int, Introduction]] = Recent(_REMEMBERED_WORKERS)

    def meet(self, layout_key: str, serial: int, present: list[Introduction]) -> Meeting:
        """`present` has all ranks' workers that are about to fetch the delivery with this serial."""
        earlier = [worker for fetched, worker in self._known.held.values() if fetched == serial]
        for worker in present:
            self._known.put((worker.worker, layout_key), (serial, worker))
        return Meeting(present, earlier, [worker for _, worker in self._known.held.values()])


def _endpoints(workers: Iterable[Introduction]) -> _Endpoints:
    found: _Endpoints = {}
    for worker in workers:
        if worker.mirror and worker.endpoint:
            found.setdefault(worker.blocks, {})[worker.mirror.holder.host] = worker.endpoint
    return found
