"""The rank's ends: CUDA IPC, NIXL from the GPU, and NIXL from host memory. They differ in whom they serve."""

import logging
from collections.abc import Collection, Mapping

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices import nixl
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.transports.base import (
    Holders,
    Payload,
    Placement,
    Request,
    Sender,
    Transport,
    WorkerSession,
    replies,
)
from checkpoint_engine.transports.pull.messages import Owners, Probed
from checkpoint_engine.transports.pull.pacing import Pacer
from checkpoint_engine.transports.pull.sender import Packer, PullSender
from checkpoint_engine.transports.pull.windows import NewWindow, Windows

logger = logging.getLogger(__name__)


class _Setting(wire.Message):
    transport: str
    wants_nixl: bool


class PullTransport(Transport):
    """The base of the transports for remote workers that have reached all ranks in a probe."""

    route = "remote"
    reads_snapshot = False
    description: str  # For the log.

    _settings: Shared[_Setting]  # Set by `introduce`.

    def __init__(
        self, cluster: Cluster, device: Device, new_window: NewWindow, mem_fraction: float | None, pacer: Pacer
    ) -> None:
        """`device` is the rank's own."""
        self._rank_is_on_gpu = device.torch_device.type != "cpu"
        self._hosts = {member.host for member in cluster.members}
        self._packer = Packer(cluster.groups, Windows(self._ring_device(device), new_window, mem_fraction), pacer)

    def _ring_device(self, device: Device) -> Device:
        return device

    def introduce(self, call: Call) -> None:
        self._settings = call.share(
            _Setting(transport=call.settings.transport, wants_nixl=nixl.is_wanted(call.settings))
        )

    def tend(self) -> None:
        self._packer.windows.sweep()

    @property
    def _setting(self) -> str:
        """`PS_TRANSPORT`. Where ranks differ, the stricter value counts."""
        given = {rank.transport for rank in self._settings.replies}
        return next((value for value in ("zmq", "nixl") if value in given), "auto")

    def _those_reached(self, workers: Collection[Placement]) -> list[Placement]:
        return [worker for worker in workers if self.name in worker.reaches and self._setting == "auto"]

    def probe(self, call: Call, sessions: list[WorkerSession]) -> list[WorkerSession]:
        windows, own = self._packer.windows, []
        try:
            try:
                own.append(windows.acquire_for_probe().export)
            except ResourceError as error:
                logger.warning("going on without %s: %s", self.description, error)
            rings = [ring for rank in call.exchange(Owners(rings=own)) for ring in rank.rings]
            for session in sessions:
                session.send(Owners(rings=rings if len(rings) == len(call.members) else []))
            troubles = {session: reply.trouble for session, reply in replies(sessions, Probed, "it did not answer")}
            call.barrier()  # The workers of other ranks read this window too.
        finally:
            windows.release()
        for trouble in dict.fromkeys(filter(None, troubles.values())) if own else ():
            logger.warning("going on without %s for a worker: %s", self.description, trouble)
        return [session for session, trouble in troubles.items() if not trouble]

    def sender(
        self, call: Call, payload: Payload, workers: list[Placement], requests: Mapping[WorkerSession, Request]
    ) -> Sender:
        return PullSender(self._packer, call, payload, requests, borrows=not self.reads_snapshot)

    def close(self) -> None:
        self._packer.close()


class IpcTransport(PullTransport):
    """For a worker on another GPU of the ranks' one host, while the checkpoint is on the ranks' GPUs.

    A snapshot is better left to the worker, which uploads it over its own GPU's link.
    """

    name = "ipc"
    description = "CUDA IPC between GPUs"

    @property
    def reported_name(self) -> str:
        return "ring"

    def is_worth_probing(self, host: str, device_id: str, in_background: bool) -> bool:
        both_on_gpus = self._rank_is_on_gpu and not device_id.startswith("CPU-")
        return both_on_gpus and self._hosts == {host} and not in_background and self._setting == "auto"

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        return self._those_reached(workers) if holders.borrowed else []


class NixlTransport(PullTransport):
    """For a worker that is not on the host of all ranks. The owners' rings are in host memory."""

    name = "nixl"
    description = "NIXL"

    def _ring_device(self, device: Device) -> Device:
        self.reads_snapshot = self._rank_is_on_gpu
        return CpuDevice()

    def is_worth_probing(self, host: str, device_id: str, in_background: bool) -> bool:
        return self._hosts != {host} and self._setting == "auto" and all(r.wants_nixl for r in self._settings.replies)

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        return list(workers) if self._setting == "nixl" else self._those_reached(workers)


class GpuNixlTransport(NixlTransport):
    """NIXL with the owners' rings on their GPUs, for a checkpoint that is still in the trainer's GPU tensors."""

    name = "nixl from gpu"
    description = "NIXL from the GPU"

    @property
    def reported_name(self) -> str:
        return NixlTransport.name

    def _ring_device(self, device: Device) -> Device:
        return device

    def is_worth_probing(self, host: str, device_id: str, in_background: bool) -> bool:
        return self._rank_is_on_gpu and not in_background and super().is_worth_probing(host, device_id, in_background)

    def serves(self, workers: Collection[Placement], holders: Holders) -> list[Placement]:
        return super().serves(workers, holders) if self._rank_is_on_gpu and holders.borrowed else []
