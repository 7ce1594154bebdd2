"""verl's checkpoint-engine backend named `checkpoint_engine`, for rollouts that have devices of their own."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray
import torch
import verl
from torch import Tensor
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.sockets import free_port
from checkpoint_engine.integrations import require_release
from checkpoint_engine.loaders.handover import Handover
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.update.report import Report
from checkpoint_engine.worker import update_weights_from_ipc

_NAME = "verl"
_LISTING = "the names and sizes of the tensors that verl gives to each actor"
"""The name of a digest that every actor registers, so that the gather fails unless they have the same."""
_LISTING_BYTES = len(wire.digest())

Pairs = Iterable[tuple[str, Tensor]]


class Backend(CheckpointEngine):
    """One of verl's actor or rollout workers as a rank. All form one job, which lasts until its members change.

    Args:
        bucket_size, is_master: Passed by verl, and ignored.
        verify, timeout: As for `publish`, from `engine_kwargs`.
    """

    def __init__(
        self, bucket_size: int, is_master: bool = False, *, verify: bool = False, timeout: Timeout = None
    ) -> None:
        require_release("verl", verl.__version__)  # Not on import, where verl would hide the error.
        self._verify, self._timeout_s = verify, Settings.read().seconds(timeout)
        self._id, self._job = uuid.uuid4().hex, ""
        self._ps: ParameterServer | None = None
        self._handover: Handover | None = None

    def prepare(self) -> dict[str, Any]:
        if self._handover is not None:  # verl may have dropped the last sync's generator without closing it.
            self._handover.close()
        if not self._job:  # The last sync failed, and other ranks may be waiting in it for this one.
            self._leave()
        host = ray.util.get_node_ip_address().strip("[]")
        return {"id": self._id, "job": self._job, "host": host, "port": free_port()}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        job = wire.digest(*(member["id"] for member in metadata))
        common = {
            "job": job,
            "anew": any(member["job"] != job for member in metadata),
            "actors": actor_wg_world_size,
            "world_size": len(metadata),
            "master_addr": metadata[0]["host"],
            "master_port": metadata[0]["port"],
        }

        def group(ranks: range) -> dict[str, list[Any]]:
            return {"rank": list(ranks), **{key: [value] * len(ranks) for key, value in common.items()}}

        return group(range(actor_wg_world_size)), group(range(actor_wg_world_size, len(metadata)))

    def init_process_group(self, job: str, anew: bool, actors: int, **place: Any) -> None:
        self._job, self._next_job, self._actors = "", job, actors  # Unless this sync succeeds, the next starts anew.
        if anew:
            self._leave()
            device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
            self._ps = ParameterServer(**place, device=device, timeout=self._timeout_s)

    def _leave(self) -> None:
        if self._ps is not None:
            self._ps.close()

    def finalize(self) -> None:
        self._job = self._next_job

    async def send_weights(self, weights: Pairs, global_steps: int | None = None) -> dict[str, float]:
        assert self._ps is not None
        report = self._publish(_share(weights, self._ps.rank, self._actors), None)
        return replace(report, total_bytes=report.total_bytes - _LISTING_BYTES).metrics()

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        def update(hand_over: Any) -> None:
            def req_func(paths: list[tuple[str, str]]) -> None:
                assert self._ps is not None
                update_weights_from_ipc(None, paths[self._ps.rank][1], run=hand_over)

            self._publish(None, req_func)

        self._handover = Handover(update)
        with closing(self._handover) as handover:
            while (bucket := await asyncio.to_thread(handover.take)) is not None:
                for pair in bucket:
                    if pair[0] != _LISTING:
                        yield pair

    def _publish(self, source: Iterator[tuple[str, Tensor]] | None, req_func: Any) -> Report:
        """Register, gather and update. `publish` would wait for the other actors amid the generator's all-gathers."""
        ps = self._ps
        assert ps is not None
        try:
            ps.register_checkpoint(_NAME, named_tensors=source, use_shared_memory_pool=True)
        finally:
            for _ in source or ():  # If this actor has failed, the others still need it in their all-gathers.
                pass
            ps.gather_metas(_NAME)  # After a failed register, this fails on all ranks.
        report = ps.update(_NAME, req_func, ranks=range(self._actors, ps.world_size), verify=self._verify)
        ps.unregister_checkpoint(_NAME)
        return report


def _share(weights: Pairs, rank: int, actors: int) -> Iterator[tuple[str, Tensor]]:
    """This actor's share of the tensors. verl gives every actor all of them, and each goes to the least loaded."""
    held, listing = [0] * actors, []
    for name, tensor in weights:
        listing.append((name, tensor.nbytes))
        held[owner := held.index(min(held))] += tensor.nbytes
        if owner == rank:
            yield name, tensor
    yield _LISTING, torch.tensor(list(wire.digest(repr(listing)).encode()), dtype=torch.uint8, device="cpu")


CheckpointEngineRegistry.register("checkpoint_engine")(Backend)
