"""NCCL, called directly in the library that torch has loaded.

Torch's `ProcessGroupNCCL` cannot be aborted while it links up, and either polls for completion or has a watchdog that
ends the process. CuPy's binding makes only blocking communicators, which cannot be aborted then either.
"""

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_engine.base.deadline import TICK_S
from checkpoint_engine.base.threads import start_loop
from checkpoint_engine.devices.interface import Backend
from checkpoint_engine.errors import ResourceError

_SUCCESS, _IN_PROGRESS = 0, 7
_UINT8 = 1
_UNSET = -(1 << 31)
_ID_KEY = "nccl-unique-id"
_LONGEST_NAP_S = 0.01
_MOST_CHANNELS, _SUBSET_CHANNELS = 32, 4
_LINKED_CHANNELS = 64  # Over all of a GPU's links. Each takes 10 MiB to receive and 2 MiB to send, so 768 MiB in all.


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of NCCL 2.17. Later releases read the size and the version, and default the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
    )


_TRANSFER = (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)  # Data, count, type, peer, communicator, stream.
_SIGNATURES = {
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
    "ncclGetUniqueId": (c_int, POINTER(_UniqueId)),
    "ncclCommInitRankConfig": (c_int, POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_int, c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_int, c_void_p),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclBcast": (c_int, *_TRANSFER),
    "ncclSend": (c_int, *_TRANSFER),
    "ncclRecv": (c_int, *_TRANSFER),
}


class Posted(NamedTuple):
    """One transfer, as the NCCL function that posts it and that function's arguments."""

    function: str
    data: Tensor
    peer: int


@cache
def _library() -> ctypes.CDLL:
    """Symbols are looked up through torch's own libraries. A torch that has NCCL linked in may hide them."""
    for path in (torch._C.__file__, "libnccl.so.2"):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
            return library
    raise ResourceError("several GPU ranks need NCCL as a shared library, which official CUDA builds of torch bring")


def channels_for(ranks_on_a_host: int, is_subset: bool) -> int:
    """The most channels that a communicator may use. By default NCCL would take 3 GB on each of 8 GPUs.

    A GPU has a link to each other one of its host, and one in the ring that broadcasts use.
    """
    channels = min(_SUBSET_CHANNELS if is_subset else _MOST_CHANNELS, max(1, _LINKED_CHANNELS // ranks_on_a_host))
    return 1 << channels.bit_length() - 1  # NCCL rounds the channels for sends and receives up to a power of two.


def in_turns(transfers: Sequence[Posted]) -> list[list[Posted]]:
    """Divide sends and receives into groups that have at most one of each for any peer, and keep their order.

    Releases of NCCL before 2.30 can hang on a group that has several.
    """
    turns: list[list[Posted]] = []
    counts = Counter[tuple[str, int]]()
    for transfer in transfers:
        turn = counts[transfer.function, transfer.peer]
        counts[transfer.function, transfer.peer] += 1
        if turn == len(turns):
            turns.append([])
        turns[turn].append(transfer)
    return turns


class Nccl(Backend):
    """One non-blocking NCCL communicator. A transfer is complete when its call returns.

    No NCCL call waits for a peer, so each is made under a lock, and an abort never meets another thread inside NCCL.
    The caller sleeps while NCCL links up and launches, and then waits on its stream. Only an abort ends a kernel whose
    peer has gone, so a watchdog thread aborts the communicator if NCCL reports an error meanwhile.
    """

    def __init__(self, device: torch.device, channels: int) -> None:
        self._config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, 0, _UNSET, _UNSET, channels, None)
        self._device = device
        self._nccl = _library()
        self._communicator = c_void_p()
        self._lock = threading.RLock()
        self._aborted = threading.Event()
        self._cause = "the communicator has been aborted"
        self._transferring = False

    def connect(self, store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> None:
        if rank == 0:
            with self._calling():
                self._check(self._nccl.ncclGetUniqueId(byref(made := _UniqueId())))
            store.set(_ID_KEY, bytes(made).hex())
        unique_id = _UniqueId.from_buffer_copy(bytes.fromhex(store.get(_ID_KEY).decode()))
        with self._calling():
            communicator, config = byref(self._communicator), byref(self._config)
            self._check(self._nccl.ncclCommInitRankConfig(communicator, size, unique_id, rank, config))
        self._await_host_side()
        start_loop("nccl-watchdog", self._watch)

    def broadcast(self, parts: Sequence[tuple[Tensor, int]]) -> None:
        self._transfer([[Posted("ncclBcast", *part) for part in parts]] if parts else [])

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        calls = [*(Posted("ncclSend", *send) for send in sends), *(Posted("ncclRecv", *part) for part in receives)]
        self._transfer(in_turns(calls))

    def _transfer(self, groups: Sequence[Sequence[Posted]]) -> None:
        """The groups are launched one after another, and the GPU is waited for once."""
        if not groups:
            return
        stream = torch.cuda.current_stream(self._device)
        try:
            for group in groups:
                self._post(group, stream.cuda_stream)
                self._transferring = True
                self._await_host_side()
            stream.synchronize()
        finally:
            self._transferring = False
        self._poll()  # An aborted kernel ends as a complete one does.

    def _post(self, group: Sequence[Posted], stream: int) -> None:
        """Post transfers as one NCCL group, so that they are one launch and no send waits for a receive that is posted
        after it.
        """
        with self._calling():
            self._check(self._nccl.ncclGroupStart())
            try:
                results = [
                    getattr(self._nccl, function)(
                        data.data_ptr(), data.nbytes, _UINT8, peer, self._communicator, stream
                    )
                    for function, data, peer in group
                ]
            finally:
                ended = self._nccl.ncclGroupEnd()
            for result in (*results, ended):
                self._check(result)

    def _await_host_side(self) -> None:
        """NCCL offers only polling. A launch takes microseconds and linking up seconds, so naps grow with the wait."""
        start = time.monotonic()
        while self._poll() == _IN_PROGRESS:
            self._aborted.wait(min((time.monotonic() - start) / 8, _LONGEST_NAP_S))

    def _watch(self) -> None:
        with suppress(dist.DistBackendError):  # The thread that waits raises it too.
            while not self._aborted.wait(TICK_S):
                if self._transferring:
                    self._poll()

    def _poll(self) -> int:
        state = c_int()
        with self._calling():
            self._check(self._nccl.ncclCommGetAsyncError(self._communicator, byref(state)))
            self._check(state.value)
        return state.value

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._device):
            if self._aborted.is_set():
                raise dist.DistBackendError(f"NCCL: {self._cause}")
            yield

    def _check(self, result: int) -> None:
        """After an error the communicator is of no use, and its kernels must not be left waiting."""
        if result not in (_SUCCESS, _IN_PROGRESS):
            words = (self._nccl.ncclGetErrorString(result), self._nccl.ncclGetLastError(None))
            self._cause = ": ".join(text.decode(errors="replace").strip() for text in words if text)
            self.abort()
            raise dist.DistBackendError(f"NCCL: {self._cause}")

    def abort(self) -> None:
        # The lock keeps the polling thread alive until this ends: NCCL's pending work uses that thread's storage.
        with self._lock, torch.cuda.device(self._device):
            if not self._aborted.is_set():
                self._aborted.set()
                if self._communicator:
                    self._nccl.ncclCommAbort(self._communicator)
