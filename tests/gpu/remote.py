"""A stand-in for vLLM whose workers are processes on GPUs, and what is published to it."""

import gc
import threading
from contextlib import suppress
from pathlib import Path

import torch

from checkpoint_engine.engines.contract import REMOTE
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver
from tests import cuda_stub
from tests.gpu.support import DELAYED, on
from tests.support.gpu_rig import BUCKET_BYTES
from tests.support.jobs import bucket_setting
from tests.support.stand_ins import Vllm
from tests.support.tensors import fingerprints, model

TRAINERS, OTHER = 1, 0  # The GPUs. A new thread starts on the second of these.
NBYTES = sum(tensor.nbytes for tensor in model().values())


def take(state, address, gpu, want, midway):
    """As an engine does, it leaves its copies queued."""
    torch.cuda.set_device(gpu)
    weights = vars(state).setdefault("weights", {})

    def run(bucket):
        for name, tensor in bucket.weights():
            assert tensor.device.index == gpu
            weights.setdefault(name, torch.empty_like(tensor)).copy_(tensor)
            if name == "w5" and midway:
                midway()

    loader = Loader(lambda catalogue, only: Choice(want and Want.of(catalogue, want)), run, lambda: None)
    state.receiver.receive(address, gpu, loader)
    return fingerprints(weights)


class GpuVllm(Vllm):
    """Each worker is a process on a GPU, and chooses its address by that. The first runs `midway` in its next load."""

    def __init__(self, rig, gpus, env=None):
        self.gpus, self.midway = gpus, None
        self.processes = [rig.process({**bucket_setting(BUCKET_BYTES), **DELAYED, **(env or {})}) for _ in gpus]
        self.each(lambda state: gc.disable())  # A full collection is rare in an engine.
        self.each(lambda state: setattr(state, "receiver", Receiver()))
        self.answering = len(gpus)  # Of data-parallel replicas, only the first one's workers answer.
        super().__init__(len(gpus))

    def _workers(self):
        holdings = self.each(lambda state: state.receiver.record.holding)
        return [(holdings[n], cuda_stub.GPU_IDS[gpu]) for n, gpu in enumerate(self.gpus[: self.answering])]

    def _load(self, handles):
        midway = None
        if self.paused:
            midway, self.midway = self.midway, None

        def work(worker):
            gpu = self.gpus[worker]
            address = handles.get(cuda_stub.GPU_IDS[gpu]) or handles[f"{REMOTE}0"]
            options = self.wants[worker], None if worker else midway
            self.weights[worker] = self.processes[worker].run(take, address, gpu, *options)

        return self._on_all_workers(work)

    def each(self, function):
        return [process.run(function) for process in self.processes]


def held(state):
    files = Path("/proc/self/maps").read_text().splitlines()
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            files.append(str(fd.readlink()))
    threads = {thread.name.removeprefix("checkpoint-engine-") for thread in threading.enumerate()}
    return {
        **state.ledger.left_open(),
        "memory": sum("memfd:checkpoint-engine" in line for line in files),
        "threads": threads & {"copy", "session", "tend-links"},
    }


def publish(state, seed, engine, **options):
    return state.ps.publish(str(seed), on(f"cuda:{TRAINERS}", model(seed)), engine, **options)
