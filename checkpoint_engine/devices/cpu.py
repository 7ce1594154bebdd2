"""The CPU: shared memory and gloo."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from os import environ
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host
from checkpoint_engine.devices.digests import xxh3_digests
from checkpoint_engine.devices.interface import NEVER, Backend, Buffer, Device, Stream, copyable

_UNUSED_TAG = 1 << 30
_LARGE_BYTES = 1 << 20


class CpuDevice(Device):
    """The host as a device: the ring is shared memory, and every copy is done at once."""

    backend_name = "gloo"
    keeps_ring = True  # Fresh pages cost several times a copy.
    pins = False
    torch_device = torch.device("cpu")

    def device_id(self, rank: int) -> str:
        return f"CPU-{rank}"

    def free_bytes(self, wanted_bytes: int) -> int:
        return host.available_bytes()

    def allocate(self, nbytes: int) -> Buffer:
        buffer = host.SharedMemory()
        try:
            buffer.grow(nbytes)
        except BaseException:
            buffer.close()
            raise
        return buffer

    def pin(self, memory: Tensor) -> Callable[[], None]:
        return lambda: None

    def digests(self, regions: Iterable[Tensor], progress: Callable[[int], None]) -> Ints:
        return xxh3_digests(regions, progress)

    def new_stream(self) -> Stream:
        return _Immediate()

    def callers_stream(self) -> Stream:
        return _Immediate()

    def new_backend(self, ranks_on_a_host: int = 1, is_subset: bool = False) -> Backend:
        return Gloo()


class _Immediate(Stream):
    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        if target.nbytes < _LARGE_BYTES or torch.get_num_threads() > 1 or not _same_bits(target, source):
            Tensor.copy_(*copyable(target, source))
        elif target.is_contiguous() and source.is_contiguous():
            # A large `memmove` bypasses the cache, and torch's copy does not.
            ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
        elif target.nbytes >= _LARGE_BYTES * len(target):
            self.copy_all(zip(target, source, strict=True))
        else:
            Tensor.copy_(*copyable(target, source))

    def finish(self) -> None:
        pass


def _same_bits(target: Tensor, source: Tensor) -> bool:
    """Whether a copy between these only moves bytes of host memory."""
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        type(side) is Tensor and side.is_cpu and not (side.is_conj() or side.is_neg()) for side in (target, source)
    )


class Gloo(Backend):
    """One gloo process group, for host memory."""

    _group: Any = None

    def connect(self, store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timeout
        options._devices = [
            gloo.create_device(interface=name) for name in environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name
        ] or [gloo.create_device(hostname=address)]
        self._group = gloo(store, rank, size, options)

    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        group, works = self._group, []
        for data, root in parts:
            options = dist.BroadcastOptions()
            options.rootRank, options.timeout = root, NEVER
            works.append(group.broadcast([data], options))
        for work in works:
            work.wait()

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        group, works = self._group, []
        for post, transfers in ((group.recv, receives), (group.send, sends)):
            tags: Counter[int] = Counter()
            for data, peer in transfers:
                tags[peer] += 1
                works.append(post([data], peer, tags[peer]))
        for work in works:
            work.wait(NEVER)

    def abort(self) -> None:
        # Gloo's own abort() leaves pending calls waiting. A receive that times out closes every connection,
        # which ends them. One from a peer whose connection is closed already fails early, so try each peer.
        group, self._group = self._group, None
        for peer in range(group.size()) if group is not None else ():
            if peer != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
