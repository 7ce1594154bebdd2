"""The GPU's digest: computed on the CPU against a plain reference, and over the stub for what it costs."""

import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoint_engine.devices import multilinear
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.devices.digests import dense_bytes
from checkpoint_engine.devices.multilinear import BLOCK_BYTES
from tests import cuda_stub
from tests.support.tensors import ALL_DTYPES, noise

MODULUS = 1 << 64


def mix(value):
    for multiplier in multilinear.MULTIPLIERS:
        value = value * multiplier % MODULUS
        value ^= value >> 32
    return value


KEYS = [mix(index + 1) | 1 for index in range(BLOCK_BYTES // 4)]


def reference(tensor):
    data = dense_bytes(tensor).numpy().tobytes() if tensor.numel() else b""
    total = len(data)
    for block, start in enumerate(range(0, len(data), BLOCK_BYTES)):
        words = struct.unpack(f"<{len(KEYS)}i", data[start : start + BLOCK_BYTES].ljust(BLOCK_BYTES, b"\0"))
        total += mix(sum(word * key for word, key in zip(words, KEYS, strict=True)) + mix(block + 1))
    return mix(total)


def digests(regions, batch_blocks=3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multilinear, "BATCH_BYTES", batch_blocks * BLOCK_BYTES)
        found = multilinear.multilinear_digests(iter(regions), int, torch.device("cpu"), CpuDevice().new_stream())
    return [digest % MODULUS for digest in found.tolist()]


@st.composite
def views(draw):
    """Of any dtype, at any offset, with any strides."""
    shape = draw(st.lists(st.integers(1, 24), max_size=3))
    whole = noise(shape, draw(st.sampled_from(ALL_DTYPES)), draw(st.integers(0, 9)))
    region = tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in shape)
    return whole[region].permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(views(), max_size=5), st.integers(1, 4))
def test_a_digest_depends_only_on_the_bytes(regions, batch_blocks):
    assert digests(regions, batch_blocks) == list(map(reference, regions))


def test_every_alignment_and_lengths_around_a_batch():
    data = noise((4 * BLOCK_BYTES,), torch.uint8)
    lengths = [blocks * BLOCK_BYTES + more for blocks in (1, 3) for more in (-1, 0, 1)]
    regions = [data[start : start + length] for start in range(9) for length in (0, 1, 5, *lengths)]
    assert digests(regions) == list(map(reference, regions))


def test_any_flipped_bit_shows():
    data = noise((BLOCK_BYTES + 5,), torch.uint8)
    flipped = data.repeat(len(data), 1)
    flipped.diagonal().bitwise_xor_((1 << torch.arange(len(data)) // 4 % 8).to(torch.uint8))
    assert len(set(digests([data, *flipped], 64))) == 1 + len(data)


def test_swapped_words_or_blocks_and_pairs_of_sign_bits_show():
    data = noise((8, BLOCK_BYTES // 4), torch.int32)
    variants = [data]
    for other in range(1, 8):
        blocks, words, signs = data.clone(), data.clone(), data.clone()
        blocks[[0, other]] = data[[other, 0]]
        words[0, [0, other]] = data[0, [other, 0]]
        signs[[0, other], 0] ^= -(1 << 31)
        variants += [blocks, words, signs]
    assert len(set(digests(variants))) == len(variants)


def test_zeros_of_different_lengths_differ():
    lengths = [*range(10), BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 2 * BLOCK_BYTES]
    assert len(set(digests(torch.zeros(length, dtype=torch.uint8) for length in lengths))) == len(lengths)


def test_a_gpu_copies_back_only_digests_waits_once_and_takes_bounded_memory(rig):
    def regions(device):
        large = noise((4 * multilinear.BATCH_BYTES + 3,), torch.uint8).to(device)
        return [large[1:], *large[:7000].split(70), large[:6000].view(60, 100)[:, 10:30]]

    def run(state):
        device, on_host, on_gpu, found = CudaDevice(1), regions("cpu"), regions("cuda:1"), []
        unpin, held = device.pin(on_host[0]), torch.cuda.memory_allocated(1)
        for given_regions in (on_gpu, on_host[:1], on_host[2:]):
            cuda_stub.take_counts()
            found.append((device.digests(given_regions, int).tolist(), cuda_stub.take_counts()))
        unpin()
        return found, torch.cuda.max_memory_allocated(1) - held

    ((from_gpu, counts), (large, uploading), (small, _)), temporary_bytes = rig.process().run(run)
    assert [digest % MODULUS for digest in from_gpu] == digests(regions("cpu"), 256)
    assert large + small == from_gpu[:1] + from_gpu[2:]
    assert counts["d2h_bytes"] < 16 * len(from_gpu)
    assert counts["h2d_bytes"] < counts["d2d_bytes"] / 100
    assert [each["stream_syncs"] + each["device_syncs"] + each["event_syncs"] for each in (counts, uploading)] == [1, 1]
    assert temporary_bytes < 3.2 * multilinear.BATCH_BYTES
