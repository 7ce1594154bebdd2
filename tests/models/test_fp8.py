"""However a tensor is divided among ranks, its pieces quantise as the whole does."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from threading import Barrier
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine import Piece, errors
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors, formats_by_name
from checkpoint_engine.sources.memory import computed
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.sources.shards import Shards
from tests.support.fp8 import block_by_block, quantised
from tests.support.tensors import fingerprints


def on_threads(pieces, format, ranks=3):
    blobs, barrier = [b""] * ranks, Barrier(ranks, timeout=60)

    def run(rank):
        def all_gather(blob):
            blobs[rank] = blob
            barrier.wait()
            return blobs

        return quantised([("w", piece) for piece in pieces[rank::ranks]], {"w": format}, all_gather)

    with ThreadPoolExecutor(ranks) as pool:
        return [pair for pairs in pool.map(run, range(ranks)) for pair in pairs]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("rows", [8, 6], ids=["whole blocks", "a divided block"])
def test_experts_quantise_together_as_each_does_alone(stacked, rows):
    whole, format = torch.randn(6, 10, 7) * torch.logspace(-3, 3, 6)[:, None, None], Fp8Format(4, 3, "_scale")
    names, formats = [f"e{n}" for n in range(6)], {f"e{n}": format for n in (0, 1, 3, 4, 5)}
    blobs, barrier = [b"", b""], Barrier(2, timeout=60)

    def run(rank):
        def all_gather(blob):
            blobs[rank] = blob
            barrier.wait()
            return blobs

        own, top = whole[:, rows:] if rank else whole[:, :rows], rows * rank
        if stacked and rank:  # Ranks need not stack alike.
            pairs = [("e0", Stack(names, Shards([Piece(own, (0, top, 0), whole.shape)])))]
        else:
            pairs = [(name, Piece(entry, (top, 0), (10, 7))) for name, entry in zip(names, own, strict=True)]
        return quantised(pairs, formats, all_gather)

    with ThreadPoolExecutor(2) as pool:
        pieces = [pair for pairs in pool.map(run, range(2)) for pair in pairs]
    alone = ((name, block_by_block(whole[int(name[1])].bfloat16(), 4, 3)) for name in formats)
    expected = {name + key[1:]: tensor for name, tensors in alone for key, tensor in tensors.items()}
    got = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    for name, piece in pieces:
        got[name][piece.region.slices] = piece.tensor
    assert fingerprints(got) == fingerprints(expected)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 13), min_size=2, max_size=3), st.booleans(), st.sampled_from([7, 40, 9999]), st.data())
def test_any_division_gives_the_bits_of_the_whole(shape, by_channel, tile, data):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, 2, shape[-2])[:, None]
    cuts = [sorted({0, length, *data.draw(st.lists(st.integers(0, length), max_size=2))}) for length in shape]
    boxes = list(product(*map(pairwise, cuts)))
    pieces = [Piece(whole[tuple(slice(*side) for side in box)], [low for low, _ in box], shape) for box in boxes]
    format = Fp8Format(1, None, "_scale") if by_channel else Fp8Format(4, 3, "_scale", data.draw(st.booleans()))
    expected = block_by_block(whole.bfloat16(), format.rows, format.columns or shape[-1], format.powers_of_two)
    got, held = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}, dict.fromkeys(expected, 0)
    with patch.object(computed, "_CPU_TILE", tile):
        for name, piece in on_threads([*pieces, Piece.nothing(whole.dtype, shape)], format):
            got[name][piece.region.slices] = piece.tensor
            held[name] += piece.tensor.numel()
    assert fingerprints(got) == fingerprints(expected)
    assert held == {name: tensor.numel() for name, tensor in expected.items()}


def test_engines_share_powers_of_two_if_one_wants_them_but_not_other_blocks():
    plain = Fp8Format(4, 3, "_scale")
    powers = plain._replace(powers_of_two=True)
    wanted = [Fp8Tensors.of(plain, [0, 1]), Fp8Tensors.of(powers, [1, 2])]
    for order in (wanted, wanted[::-1]):
        assert formats_by_name(order, ["a", "b", "c"]) == {"a": plain, "b": powers, "c": powers}
    with pytest.raises(errors.MismatchError, match="'c' in different FP8 formats"):
        formats_by_name([*wanted, Fp8Tensors.of(plain._replace(rows=2), [2])], ["a", "b", "c"])
