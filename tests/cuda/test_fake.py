"""The fake keeps the rules that the other tests rely on it for."""

import mmap
from contextlib import contextmanager

import pytest
import torch

from checkpoint_engine.devices import host
from checkpoint_engine.devices.cuda import CudaDevice
from tests.cuda.fake.machine import Violation
from tests.cuda.fake.runtime import GRANULE_BYTES, CUDARuntimeError


@contextmanager
def refused(status):
    with pytest.raises(CUDARuntimeError) as error:
        yield
    assert error.value.status == status


@contextmanager
def violation(state, words):
    with pytest.raises(Violation, match=words):
        yield
    assert len(state.driver.machine.take_violations()) == 1


def test_rules_of_handles(rig):
    exporter, importer = rig.process(), rig.process()

    def export(state):
        runtime = state.runtime
        state.pointer, ragged = runtime.malloc(GRANULE_BYTES), runtime.malloc(100)
        with violation(state, "granule"):
            runtime.ipcGetMemHandle(ragged)
        runtime.free(ragged)
        with refused(1):
            runtime.ipcGetMemHandle(state.pointer + 256)
        with refused(2):
            runtime.malloc(1 << 40)
        handle = runtime.ipcGetMemHandle(state.pointer)
        with refused(201):
            runtime.ipcOpenMemHandle(handle, 1)
        return handle

    def open_twice_and_close_once(state, handle):
        runtime = state.runtime
        with refused(1):
            runtime.ipcOpenMemHandle(handle, 0)
        with violation(state, "64 bytes"):
            runtime.ipcOpenMemHandle(handle[1:], 1)
        with torch.cuda.device(1), violation(state, "another GPU"):
            runtime.ipcOpenMemHandle(handle, 1)
        pointer = runtime.ipcOpenMemHandle(handle, 1)
        assert runtime.ipcOpenMemHandle(handle, 1) == pointer
        with torch.cuda.device(1), violation(state, "another device"):
            runtime.ipcCloseMemHandle(pointer)
        runtime.ipcCloseMemHandle(pointer)
        return state.driver.left_open(), state.driver.contexts

    def free_too_soon(state):
        with violation(state, "had it open"):
            state.runtime.free(state.pointer)

    assert importer.run(open_twice_and_close_once, exporter.run(export)) == (["opened handle"], {0, 1})
    exporter.run(free_too_soon)
    rig.kill(importer)
    exporter.run(lambda state: state.runtime.free(state.pointer))


def test_rules_of_registration(rig):
    def run(state):
        runtime, mapping, half = state.runtime, mmap.mmap(-1, 2 * mmap.PAGESIZE), mmap.PAGESIZE
        memory, on_gpu = host.as_tensor(mapping), torch.zeros(2 * half, dtype=torch.uint8, device="cuda:0")
        base, read_only = memory.data_ptr(), host.as_tensor(mmap.mmap(-1, half, prot=mmap.PROT_READ))
        for status, arguments in [(1, (base, 0, 0)), (1, (read_only.data_ptr(), half, 0)), (801, (base, half, 8))]:
            with refused(status):
                runtime.hostRegister(*arguments)
        with refused(713):
            runtime.hostUnregister(base)
        runtime.hostRegister(base, half, 0)
        with refused(712):
            runtime.hostRegister(base + 8, 8, 0)
        with pytest.raises(RuntimeError, match="invalid argument"):
            on_gpu.copy_(memory, non_blocking=True)
        on_gpu[:half].copy_(memory[:half], non_blocking=True)
        with violation(state, "in flight"):
            runtime.hostUnregister(base)
        torch.cuda.synchronize()
        runtime.hostRegister(base, half, 0)
        del memory, mapping
        with violation(state, "unmapped"):
            runtime.hostUnregister(base)
        return state.driver.left_open()

    process = rig.process()
    assert process.run(run) == []
    rig.kill(process)  # Its ledger has counted no call that raised.


def test_copies_are_late_and_freed_memory_is_out_of_bounds(rig):
    def run(state):
        device, source = CudaDevice(1), torch.ones(64, dtype=torch.uint8)
        unpin, ring, stream = device.pin(source), device.allocate(64), device.new_stream()
        with stream.current():
            stream.copy(ring.memory[:64], source)
        seen = [int(ring.memory.sum())]
        stream.finish()
        seen.append(int(ring.memory.sum()))
        unpin()
        ring.close()
        with violation(state, "after it was freed"):
            ring.memory.cpu()
        return seen

    assert rig.process().run(run) == [0, 64]


def test_a_group_with_torchs_defaults_is_a_violation(rig):
    def run(state):
        nccl = torch.distributed.ProcessGroupNCCL
        with pytest.raises(Violation):
            nccl(torch.distributed.HashStore(), 0, 1, nccl.Options())

    rig.process().run(run)
    assert "ends the process" in rig.machine.take_violations()[0]
