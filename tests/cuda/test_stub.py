"""The stub keeps the rules that the other tests rely on it for."""

import ctypes
import mmap
import os
import resource
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from checkpoint_engine.devices import host
from checkpoint_engine.devices.cuda import CudaDevice
from tests import cuda_stub
from tests.support.actors import ActorDied
from tests.support.gpu_rig import take_violations

GRANULE_BYTES = 2 << 20


@contextmanager
def refused(state, status):
    with pytest.raises(state.runtime.CUDARuntimeError) as error:
        yield
    assert error.value.status == status


@contextmanager
def violation(words, env=os.environ):
    yield
    (line,) = take_violations(Path(env["CUDA_STUB_VIOLATIONS"]))
    assert words in line


def assert_fatal(rig, function):
    process = rig.process()
    process.run(lambda state: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)))
    with pytest.raises(ActorDied):
        process.run(function)
    rig.forget(process)


def test_rules_of_handles(rig):
    exporter, importer = rig.process(), rig.process()

    def export(state):
        runtime = state.runtime
        state.pointer, ragged = runtime.malloc(GRANULE_BYTES), runtime.malloc(100)
        with violation("granule"):
            runtime.ipcGetMemHandle(ragged)
        runtime.free(ragged)
        with refused(state, 1):
            runtime.ipcGetMemHandle(state.pointer + 256)
        with refused(state, 2):
            runtime.malloc(1 << 40)
        handle = runtime.ipcGetMemHandle(state.pointer)
        with refused(state, 201):
            runtime.ipcOpenMemHandle(handle, 1)
        return handle

    def open_and_leave_open(state, handle):
        runtime = state.runtime
        with refused(state, 1):
            runtime.ipcOpenMemHandle(handle, 0)
        with torch.cuda.device(1), patch.dict(os.environ, CUDA_STUB_NO_PEERS="1"), refused(state, 217):
            runtime.ipcOpenMemHandle(handle, 1)
        pointer, own = runtime.ipcOpenMemHandle(handle, 1), runtime.malloc(8)
        runtime.memcpyAsync(own, pointer, 8, runtime.memcpyDeviceToDevice, 0)
        with violation("in flight"):
            runtime.ipcCloseMemHandle(pointer)
        pointer = runtime.ipcOpenMemHandle(handle, 1)
        assert runtime.ipcOpenMemHandle(handle, 1) == pointer
        with torch.cuda.device(1), violation("another device"):
            runtime.ipcCloseMemHandle(pointer)
        return cuda_stub.contexts()

    assert importer.run(open_and_leave_open, exporter.run(export)) == {0, 1}
    with violation("had it open", rig.env):
        exporter.run(lambda state: state.runtime.free(state.pointer))
    rig.kill(importer)


def test_rules_of_registration(rig):
    def run(state):
        runtime, mapping, half = state.runtime, mmap.mmap(-1, 2 * mmap.PAGESIZE), mmap.PAGESIZE
        memory, on_gpu = host.as_tensor(mapping), torch.zeros(2 * half, dtype=torch.uint8, device="cuda:0")
        base, read_only = memory.data_ptr(), host.as_tensor(mmap.mmap(-1, half, prot=mmap.PROT_READ))
        for status, arguments in [(1, (base, 0, 0)), (1, (read_only.data_ptr(), half, 0)), (801, (base, half, 8))]:
            with refused(state, status):
                runtime.hostRegister(*arguments)
        with refused(state, 713):
            runtime.hostUnregister(base)
        runtime.hostRegister(base, half, 0)
        with refused(state, 712):
            runtime.hostRegister(base + 8, 8, 0)
        runtime.hostRegister(base + half, half, 0)
        with refused(state, 1):  # It crosses from one registration into the next.
            runtime.memcpyAsync(on_gpu.data_ptr(), base, 2 * half, runtime.memcpyHostToDevice, 0)
        on_gpu[:half].copy_(memory[:half], non_blocking=True)
        with violation("in flight"):
            runtime.hostUnregister(base)
        torch.cuda.synchronize()
        del memory, mapping
        with violation("unmapped"):
            runtime.hostUnregister(base + half)

    rig.process().run(run)


def test_a_copy_is_counted_and_happens_only_when_its_stream_is_waited_for(rig):
    def run(state):
        device, source = CudaDevice(1), torch.ones(64, dtype=torch.uint8)
        unpin, ring, stream = device.pin(source), device.allocate(64), device.new_stream()
        stream.copy(ring.memory[:64], source)
        seen = [int(ring.memory[:64].cpu().sum())]
        stream.finish()
        seen.append(int(ring.memory[:64].cpu().sum()))
        unpin()
        ring.close()
        return seen, cuda_stub.take_counts()

    seen, counts = rig.process().run(run)
    assert seen == [0, 64]
    assert [counts[f"{kind}_bytes"] for kind in ("h2d", "d2h", "d2d", "pageable")] == [64, 128, 0, 128]


def test_freed_memory_is_out_of_bounds(rig):
    def run(state):
        ring = CudaDevice(1).allocate(64)
        ring.close()
        ctypes.string_at(ring.memory.data_ptr(), 1)

    assert_fatal(rig, run)


def test_a_missing_call_ends_the_process(rig):
    with violation("cudaMallocManaged is missing", rig.env):
        assert_fatal(rig, lambda state: state.runtime.mallocManaged(64))


def test_a_kernel_gives_its_result_or_raises(rig):
    process = rig.process()
    assert process.run(lambda state: (torch.arange(4, device="cuda") * 3).half().tolist()) == [0, 3, 6, 9]
    with pytest.raises(RuntimeError, match="no kernel"):
        process.run(lambda state: torch.ones(4, device="cuda").sin())
