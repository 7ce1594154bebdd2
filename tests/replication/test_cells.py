"""The pure parts of the TCP path: cells and their blocks, the pages to pin, and the choice of a delta."""

import mmap
import random
from itertools import pairwise

import numpy as np
import pytest

from checkpoint_engine import Piece, errors
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.replication import block_layout
from checkpoint_engine.transports.base import Order
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.transports.zmq import cuts as cutting
from checkpoint_engine.transports.zmq.arrangement import TrainerLayout
from checkpoint_engine.transports.zmq.cuts import Cuts
from checkpoint_engine.transports.zmq.pace import Pace
from tests.replication.steps import loaded, offer, opened
from tests.support.tensors import fingerprints, model, noise


def layout_of(ps, tensors):
    offer(ps, "a", tensors)
    return ps._runtime.registry.find("a").manifest.layout


@pytest.mark.parametrize("block_bytes", [16, 200, 1 << 20])
def test_any_slices_of_any_shards_arrive(source, monkeypatch, block_bytes):
    monkeypatch.setattr(cutting, "_SMALLEST_CELL_BYTES", 1)
    monkeypatch.setattr(block_layout, "BLOCK_BYTES", block_bytes)
    rng, tensors, pieces = random.Random(block_bytes), {}, []
    for number in range(24):
        full = tensors[f"t{number}"] = noise([rng.randint(2, 9) for _ in range(1 + number % 4)], seed=number)
        dim = rng.randrange(full.ndim)
        for low, high in pairwise(sorted({0, rng.randrange(full.shape[dim]), full.shape[dim]})):
            start = tuple(low * (axis == dim) for axis in range(full.ndim))
            pieces.append((f"t{number}", Piece(full.narrow(dim, low, high - low), start, full.shape)))

    def some(length):
        return slice(None) if rng.random() < 0.4 else slice(*sorted(rng.sample(range(length + 1), 2)))

    with opened(offer(source, "a", pieces)) as published:
        for _ in range(3):
            want = {name: tuple(map(some, tensor.shape)) for name, tensor in tensors.items()}
            assert loaded(published, want) == fingerprints({name: tensors[name][where] for name, where in want.items()})


def test_experts_that_are_wanted_alike_are_not_cut_apart(source):
    layout = layout_of(source, {"experts": noise((16, 64, 128)), "bias": noise((128,))})
    regions = [(slice(expert, expert + 1), slice(None), slice(32, 64)) for expert in range(8)]
    cuts = Cuts.of(Want.of(layout.catalogue, {"experts": regions, "bias": slice(0, 32)}), layout.catalogue)
    cells = Cuts.decode(cuts.encoded).cells(layout)
    assert sorted(cells.size.tolist()) == [[8, 64, 32]] * 4 + [[8, 64, 64]] * 2 + [[128, 1, 1]]


@pytest.mark.parametrize("blob", [b"", b"not zstd", Cuts(np.arange(1, 9)).encoded[:-1], Cuts(np.array([2, 1])).encoded])
def test_malformed_cuts_are_refused(blob):
    with pytest.raises(errors.ProtocolError, match="malformed cuts"):
        Cuts.decode(blob)


@pytest.mark.parametrize(
    ("where", "mapped", "ranges"),
    [
        (slice(0, 64), (), 1),
        ((slice(None), slice(64, 128)), (), 1),
        (slice(0, 64), (0,), 4),
        ((slice(None), slice(64, 128)), (0,), None),
    ],
)
def test_only_pages_that_are_read_are_pinned(source, where, mapped, ranges):
    layout = layout_of(source, tensors := model(0, 4, (512, 512)))
    want = Want.of(layout.catalogue, dict.fromkeys(tensors, where))
    order = Order(layout.key, layout.catalogue, None, Choice(want))
    (pages,) = TrainerLayout(layout).arrange(order, mapped, Cuts.of(want, layout.catalogue).encoded).pages.values()
    if ranges is None:
        assert pages is None
    else:
        assert len(pages) == ranges
        assert 0 <= np.diff(pages).sum() - layout.catalogue.total_bytes // 8 <= 2 * ranges * mmap.PAGESIZE


def test_the_faster_way_is_taken_and_a_change_of_the_link_is_noticed():
    pace = Pace()
    pace.record(False, 1, 20.0)
    for whole_s, patch_s in [(20.0, 1.0), (0.3, 1.0), (20.0, 1.0), (20.0, 25.0), (20.0, 2.0)]:
        spent_s = 0.0
        for batch in range(4000):
            patches = pace.choose_patches(1)
            pace.record(patches, 1, seconds := patch_s if patches else whole_s)
            spent_s += seconds if batch >= 2000 else 0
        assert spent_s / 2000 < 1.03 * min(whole_s, patch_s)
