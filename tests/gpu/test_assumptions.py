"""What the CUDA path takes for granted, each thing by itself. If an update fails on a GPU, look here first."""

import mmap
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from checkpoint_engine.cluster.groups import serve_store
from checkpoint_engine.devices import host
from checkpoint_engine.devices.cuda import CudaDevice
from tests import cuda_stub
from tests.support.actors import wait_until
from tests.support.jobs import one_gpu_env

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
RING_BYTES = 4 << 20


def gpu(name):
    return CudaDevice(torch.device(name).index)


def export(state, device):
    state.ring = gpu(device).allocate(RING_BYTES)
    state.ring.memory.fill_(7)
    torch.cuda.synchronize(device)
    return state.ring.handle


def open_and_answer(state, device, handle):
    state.ring = gpu(device).open(handle)
    assert state.ring.memory.device == torch.device(device)
    found = state.ring.memory.cpu().unique().tolist()
    state.ring.memory.fill_(9)
    torch.cuda.synchronize(device)
    return found


def read_and_close(state):
    with closing(state.ring):
        return state.ring.memory.cpu().unique().tolist()


def test_a_raw_allocation_is_shared_without_a_copy_beside_expandable_segments(rig):
    device, exporter, importer = rig.device, rig.process(EXPANDABLE), rig.process(EXPANDABLE)

    def allocate(state):
        state.tensor = torch.full((3 * RING_BYTES,), 5, dtype=torch.uint8, device=device)
        return {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}

    assert exporter.run(allocate) == importer.run(allocate) == {True}
    assert importer.run(open_and_answer, rig.device, exporter.run(export, rig.device)) == [7]
    assert importer.run(read_and_close) == [9]
    assert exporter.run(read_and_close) == [9]
    assert exporter.run(lambda state: state.tensor.cpu().unique().tolist()) == [5]


_IMPORTER = """
import sys, types, torch
from checkpoint_engine.devices.interface import Handle
from tests.gpu import test_assumptions as test
from tests.support import gpu_rig
device, handle = sys.argv[1:]
state = types.SimpleNamespace()
gpu_rig.prepare(state)
assert test.open_and_answer(state, device, Handle.model_validate_json(handle)) == [7]
test.read_and_close(state)
print("opened by torch", torch.__version__)
"""


def test_another_python_opens_the_handle(rig):
    """To try two releases of torch, set OTHER_PYTHON to an interpreter that has the second."""
    exporter = rig.process()
    handle = exporter.run(export, rig.device).model_dump_json()
    arguments = ["-c", _IMPORTER, rig.device, handle]
    python, root = os.environ.get("OTHER_PYTHON", sys.executable), Path(__file__).parents[2]
    subprocess.run([python, *arguments], cwd=root, env={**os.environ, **rig.env}, check=True, timeout=200)
    assert exporter.run(read_and_close) == [9]


def test_two_ranks_share_a_gpu_and_one_aborts_when_the_other_is_killed(rig):
    device, store = rig.device, serve_store("127.0.0.1")
    ranks, port = [rig.process(one_gpu_env(rank)) for rank in range(2)], store.port

    def meet(state, rank):
        timeout = timedelta(seconds=60)
        state.backend, state.stream = gpu(device).new_backend(), gpu(device).new_stream()
        with state.stream.current():
            state.backend.connect(dist.TCPStore("127.0.0.1", port, timeout=timeout), rank, 2, "127.0.0.1", timeout)
            data = state.data = torch.full((3, 1 << 20), rank + 1, dtype=torch.uint8, device=device)
            state.backend.exchange([(data[0], 1 - rank)], [(data[1], 1 - rank)])
            state.backend.broadcast([(data[2], 1)])
            state.stream.finish()
            return [row.unique().tolist() for row in data.cpu()]

    def get_stuck(state):
        def receive():
            with state.stream.current():
                state.entering.set()
                with suppress(RuntimeError):
                    state.backend.broadcast([(state.data[2], 1)])
                state.stream.finish()

        state.entering, state.thread = threading.Event(), threading.Thread(target=receive, daemon=True)
        state.thread.start()
        state.entering.wait()

    def abort(state):
        start = time.monotonic()
        state.backend.abort()
        wait_until(lambda: not state.thread.is_alive(), "the broadcast to end")
        torch.cuda.synchronize(device)
        return time.monotonic() - start, state.data[0].cpu().unique().tolist()

    replies = [actor.submit(meet, rank) for rank, actor in enumerate(ranks)]
    assert [reply.result() for reply in replies] == [[[1], [2], [2]], [[2], [1], [2]]]
    ranks[0].run(get_stuck)
    rig.kill(ranks[1])
    seconds, still_there = ranks[0].run(abort)
    print(f"the abort took {seconds:.2f} s")
    assert still_there == [1]


def test_what_can_be_pinned(rig, shm, tmp_path):
    device, nbytes = rig.device, 1 << (20 if cuda_stub.ACTIVE else 25)

    def of_file(folder, **how):
        with open(folder / "pinned", "w+b") as file:
            file.truncate(nbytes)
            return mmap.mmap(file.fileno(), nbytes, **how)

    def survey(state):
        torch.cuda.set_device(device)
        on_gpu, memfd, found = torch.zeros(nbytes, dtype=torch.uint8, device=device), host.SharedMemory(), {}
        memfd.grow(nbytes)
        kinds = {
            "anonymous": (lambda: mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), 1),
            "memfd": (lambda: mmap.mmap(memfd.fd, nbytes), 1),
            "tmpfs": (lambda: of_file(shm), 1),
            "disk, shared": (lambda: of_file(tmp_path), 1),
            "disk, private": (lambda: of_file(tmp_path, flags=mmap.MAP_PRIVATE), 1),
            "read-only": (lambda: of_file(shm, prot=mmap.PROT_READ), 1),
            "read-only, declared so": (lambda: of_file(shm, prot=mmap.PROT_READ), 8),
        }
        for kind, (mapping, flags) in kinds.items():
            memory, start = host.as_tensor(mapping()), time.perf_counter()
            try:
                state.runtime.hostRegister(memory.data_ptr(), nbytes, flags)
            except state.runtime.CUDARuntimeError as error:
                found[kind] = f"refused: {error}"
                continue
            pinned = time.perf_counter()
            on_gpu.copy_(memory, non_blocking=True)
            torch.cuda.synchronize(device)
            speeds = [nbytes / seconds / 1e9 for seconds in (pinned - start, time.perf_counter() - pinned)]
            found[kind] = "pinned at {:.1f} GB/s, copied at {:.1f} GB/s".format(*speeds)
            state.runtime.hostUnregister(memory.data_ptr())
        return found, state.runtime.deviceGetAttribute(113, torch.device(device).index)

    found, supports_read_only = rig.process().run(survey)
    print(*(f"{kind}: {result}" for kind, result in found.items()), f"attribute 113: {supports_read_only}", sep="\n")
    for kind in ("anonymous", "memfd", "tmpfs"):
        assert found[kind].startswith("pinned"), kind


@pytest.mark.parametrize("victim", ["importer", "exporter"])
def test_either_process_survives_the_death_of_the_other(rig, victim):
    device, exporter, importer = rig.device, rig.process(), rig.process()
    importer.run(open_and_answer, device, exporter.run(export, device))
    killed, survivor = (importer, exporter) if victim == "importer" else (exporter, importer)
    rig.kill(killed)
    assert survivor.run(read_and_close) == [9]
    survivor.run(export, device)
    assert survivor.run(read_and_close) == [7]
