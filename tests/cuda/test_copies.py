"""`Stream.copy` on CUDA: how copies are cut up, on the CPU, and what they do and cost, over the stub."""

import itertools
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoint_engine.devices import cuda, cuda_stream, host
from checkpoint_engine.devices.cuda_stream import Borders, rectangles
from checkpoint_engine.devices.tensors import flat_range
from tests import cuda_stub
from tests.support.tensors import fingerprint, fingerprints, model, noise

shapes = st.lists(st.integers(1, 6), max_size=4)


@given(shapes, st.data())
def test_a_flat_range_holds_just_its_elements(shape, data):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    low = data.draw(st.integers(0, tensor.numel()))
    high = data.draw(st.integers(low, tensor.numel()))
    views = list(flat_range(tensor, low, high))
    assert [number for view in views for number in view.flatten().tolist()] == list(range(low, high))
    assert len(views) <= max(1, 2 * len(shape))


@given(shapes, st.data())
def test_rectangles_cover_a_copy_once_and_cross_no_border(shape, data):
    def region(whole_of):
        margins = [data.draw(st.integers(0, 1)) for _ in shape]
        whole = whole_of([size + margin for size, margin in zip(shape, margins, strict=True)], dtype=torch.int16)
        return whole, whole[tuple(slice(margin, None) for margin in margins)]

    (memory, source), (ring, target), borders = region(noise), region(torch.zeros), Borders()
    addresses = [memory.data_ptr() + at for at in data.draw(st.lists(st.integers(0, memory.nbytes), max_size=4))]
    borders.add(*addresses)
    for part, into in rectangles(source, target, borders):
        last = part[(-1,) * part.ndim].data_ptr()
        assert not any(part.data_ptr() < address <= last for address in addresses)
        assert part.ndim <= 2
        assert part.stride(-1) == into.stride(-1) == 1
        into += part
    assert torch.equal(target, source)
    assert ring.count_nonzero() == source.count_nonzero()


def test_columns_of_many_experts_are_one_rectangle():
    columns = torch.zeros(8, 16, 32)[:, :, 8:16]
    assert [part.shape for part, _ in rectangles(columns, torch.zeros(8, 16, 8), Borders())] == [(128, 32)]


SHAPE = (6, 20, 33)
LAYOUTS = {
    "dense": lambda flat: flat[:3960].view(SHAPE),
    "columns": lambda flat: flat[: 6 * 21 * 40].view(6, 21, 40)[:, 1:, 3:36],
    "transposed": lambda flat: flat[:3960].view(33, 20, 6).permute(2, 1, 0),
}
PLACES = ("pageable", "pinned", "cuda:1", "cuda:0")


@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.float8_e4m3fn,) * 2])
def test_any_layout_is_copied_between_any_two_places(rig, dtypes):
    def run(state):
        state.gpus_used, cuda.PIN_CHUNK_BYTES, cuda_stream.STAGING_BYTES = 2, mmap.PAGESIZE, 5000
        device, pageable = cuda.CudaDevice(1), {}
        stream, arenas = device.new_stream(), [host.as_tensor(mmap.mmap(-1, 6 * mmap.PAGESIZE)) for _ in range(2)]
        unpins = list(map(device.pin, arenas))

        def fill(side, place, seed):
            data = torch.randn(5040, generator=torch.Generator().manual_seed(seed)).to(dtypes[side])
            if place == "pinned":
                return data, arenas[side][: data.nbytes].view(data.dtype).copy_(data)
            return data, data.clone() if place == "pageable" else data.to(place)

        for case in itertools.product(PLACES, LAYOUTS, PLACES, LAYOUTS):
            (values, source), (expected, target) = fill(0, case[0], 1), fill(1, case[2], 2)
            LAYOUTS[case[3]](expected).copy_(LAYOUTS[case[1]](values))
            cuda_stub.take_counts()
            stream.copy(LAYOUTS[case[3]](target), LAYOUTS[case[1]](source))
            stream.finish()
            pageable[case] = cuda_stub.take_counts()["pageable_bytes"]
            assert fingerprint(target) == fingerprint(expected), case
        for unpin in unpins:
            unpin()
        return pageable

    for (source, source_layout, target, target_layout), nbytes in rig.process().run(run).items():
        uploaded = source == "pinned" and source_layout != "transposed" and dtypes[0] is dtypes[1]
        downloaded = target == "pinned" and target_layout != "transposed"
        assert not (nbytes and (uploaded or downloaded)), (source, source_layout, target, target_layout)


def test_a_cast_into_host_memory_takes_bounded_gpu_memory(rig):
    def run(state):
        cuda_stream.STAGING_BYTES = 1 << 16
        source, target = torch.ones(1000, 1000, device="cuda:1"), torch.zeros(1000, 1000, dtype=torch.bfloat16)
        stream, held = cuda.CudaDevice(1).new_stream(), torch.cuda.memory_allocated(1)
        stream.copy(target, source)
        stream.finish()
        return target.unique().tolist(), torch.cuda.max_memory_allocated(1) - held

    values, temporary_bytes = rig.process().run(run)
    assert values == [1]
    assert 0 < temporary_bytes <= 1 << 16


def test_columns_come_from_an_arena_pinned_in_chunks_and_never_through_pageable_memory(rig):
    device, job, whole = rig.device, rig.job(1), model(shape=(64, 48))
    job.each(lambda state: setattr(cuda, "PIN_CHUNK_BYTES", 2 * mmap.PAGESIZE))
    job.register("a", lambda rank: {name: tensor.to(device) for name, tensor in whole.items()})
    assert job.each(lambda state: state.ledger.held("hostRegister")) == [9]
    job.each(cuda_stub.take_counts)
    columns = (slice(None), slice(12, 36))
    assert job.update("a", [dict.fromkeys(whole, columns)]) == [fingerprints({n: t[columns] for n, t in whole.items()})]
    (counts,) = job.each(cuda_stub.take_counts)
    assert (counts["h2d_bytes"], counts["pageable_bytes"]) == (12 * 64 * 24 * 2, 0)
    assert job.update("a", verify=True) == [fingerprints(whole)]


def test_a_copy_spans_pinned_ranges_and_the_gaps_between_them(rig):
    def run(state):
        device, memory = cuda.CudaDevice(1), host.as_tensor(mmap.mmap(-1, 200 * mmap.PAGESIZE))
        memory.copy_(noise(memory.shape, torch.uint8))
        unpins, stream = list(map(device.pin, memory.split(mmap.PAGESIZE)[::2])), device.new_stream()
        stream.copy(target := torch.empty_like(memory, device="cuda:1"), memory)
        stream.finish()
        counts = cuda_stub.take_counts()
        for unpin in unpins:
            unpin()
        assert cuda_stream.pin_borders.within(memory.data_ptr(), len(memory)) is None
        return torch.equal(target.cpu(), memory), counts["pageable_bytes"] / counts["h2d_bytes"]

    assert rig.process().run(run) == (True, 0.5)
