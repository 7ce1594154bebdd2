"""`ProcessGroupNCCL`. Gloo moves the bytes. As in NCCL, work whose peer has gone waits until it is aborted."""

import os
import threading
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from checkpoint_engine.devices.cpu import Gloo
from checkpoint_engine.devices.interface import NEVER
from tests.cuda.fake.tensors import plain, require_live


class Options:
    __slots__ = ("_timeout", "config")

    def __init__(self):
        self._timeout = timedelta(minutes=10)
        self.config = SimpleNamespace(blocking=None)


class _Group:
    Options = Options
    driver = None

    def __init__(self, store, rank, size, options):
        violate = self.driver.machine.violate
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
            violate("with this error handling, an NCCL error ends the process")
        if os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1":
            violate("after an NCCL error, this group's watchdog would set off the monitor of the default group")
        if options._timeout < timedelta(days=1):
            violate("torch's timeout could come before the caller's")
        if options.config.blocking != (0 if torch.__version__ >= (2, 10) else 1):
            violate("a communicator of this mode cannot be aborted safely in this release of torch")
        self.aborted = threading.Event()
        self._store, self._rank, self._size = store, rank, size
        self._gloo = Gloo()
        self._device = None
        self._batch = None

    def eager_connect_single_device(self, device):
        uuid = self.driver.uuids[device.index]
        self._store.set(f"gpu-{self._rank}", f"{os.environ.get('NCCL_HOSTID')} {uuid}")
        if len({self._store.get(f"gpu-{rank}") for rank in range(self._size)}) < self._size:
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        self._gloo.connect(self._store, self._rank, self._size, "127.0.0.1", NEVER)
        self._device = device
        self.aborted.clear()  # An abort that came before the communicator did has no effect on it.
        self.driver.groups.append(self)

    def _bytes(self, tensors, peer):
        (tensor,) = tensors
        if self.aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        if tensor.device != self._device:
            self.driver.machine.violate(f"a tensor on {tensor.device} went to a communicator on {self._device}")
        if not tensor.is_contiguous() or not 0 <= peer < self._size:
            raise ValueError("NCCL takes contiguous tensors, and ranks of the group")
        return tensor

    def _launch(self, tensors, move):
        def kernel():
            require_live(*tensors)
            try:
                if not self.aborted.is_set():
                    move()
            except (RuntimeError, AttributeError):  # The second if gloo is aborted just as this starts.
                self.aborted.wait()

        stream = self.driver.current_stream(self._device)
        stream.queue.append((kernel, None))
        return SimpleNamespace(wait=stream.synchronize)  # An abort ends the wait, and need not make it raise.

    def broadcast(self, tensors, options):
        data, root = self._bytes(tensors, options.rootRank), options.rootRank
        return self._launch([data], lambda: self._gloo.broadcast([(plain(data), root)]))

    def _start_coalescing(self):
        self._batch = ([], [])

    def _transfer(self, direction, tensors, peer):
        if self._batch is None or peer == self._rank:
            self.driver.machine.violate("a send or receive outside a batch, or with this rank itself, can deadlock")
        self._batch[direction].append((self._bytes(tensors, peer), peer))

    def send(self, tensors, peer, tag):
        self._transfer(0, tensors, peer)

    def recv(self, tensors, peer, tag):
        self._transfer(1, tensors, peer)

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        if not (tensors := [data for transfers in batch for data, _ in transfers]):
            return None
        sends, receives = ([(plain(data), peer) for data, peer in transfers] for transfers in batch)
        return self._launch(tensors, lambda: self._gloo.exchange(sends, receives))

    def abort(self):
        self.aborted.set()
        self._gloo.abort()


def backend_class(driver):
    return type("ProcessGroupNCCL", (_Group,), {"driver": driver})
