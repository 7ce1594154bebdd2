"""torch.distributed's default group, for callers that ask for one. The server runs no collective on it."""

from datetime import timedelta

import torch.distributed as dist

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.groups import Groups, serve_store
from checkpoint_engine.errors import DisagreementError


class _GroupState(wire.Message):
    initialized: bool
    port: int


class DefaultGroup:
    """Creates the default group on request, and on closing destroys it only if it is still that one."""

    def __init__(self) -> None:
        self._made: object = None
        self._store: dist.TCPStore | None = None

    def ensure(self, call: Call, groups: Groups, backend: str) -> None:
        members, timeout = call.members, timedelta(seconds=call.timeout_s)
        served = serve_store(members[0].address) if call.rank == 0 and not dist.is_initialized() else None
        states = call.exchange(_GroupState(initialized=dist.is_initialized(), port=served.port if served else 0))
        if len({state.initialized for state in states}) > 1:
            raise DisagreementError("some ranks have a default process group already, and some do not")
        if not states[0].initialized:
            self._store = served

            def connect(stream: object) -> None:
                store = dist.TCPStore(members[0].address, states[0].port, timeout=timeout)
                dist.init_process_group(backend, store=store, rank=call.rank, world_size=len(members), timeout=timeout)

            groups.run(call, connect)
            self._made = dist.group.WORLD
        call.barrier()

    def close(self) -> None:
        if self._made is not None and self._made is dist.group.WORLD:
            dist.destroy_process_group()
        self._made = self._store = None
