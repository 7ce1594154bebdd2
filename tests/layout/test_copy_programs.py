"""Compiling copies into programs, and sorting a program's copies into launches."""

from itertools import product
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine.devices.batching import launches
from checkpoint_engine.layout.copies import Copies, Copy, Strided, compile_copies, views
from checkpoint_engine.layout.regions import dense_strides
from tests.support.tensors import ALL_DTYPES, fingerprint, noise

ROOM = 6 * 5 * 4 * 6


def table(copies, batches=None):
    def column(values, fill=None):
        return np.array(values if fill is None else [(*[fill] * (4 - len(row)), *row) for row in values], np.int64)

    source, read, target, write = zip(*copies, strict=True)
    sides = [
        (column(base), column([view.offset for view in side]), column([view.strides for view in side], 1))
        for base, side in ((source, read), (target, write))
    ]
    return Copies(column(batches or [0] * len(copies)), column([view.shape for view in read], 1), *sides[0], *sides[1])


def run(program, targets):
    for target, source in views(program, [torch.arange(1, 4 * ROOM) * (1, -1)[base] for base in range(2)], targets):
        target.copy_(source)


@st.composite
def scattered(draw):
    """Some cells of a grid over each target, read from places that are mostly, but not always, at even distances."""
    shape, copies = (6, 5, 4, 6), []
    for target in range(2):
        cell = [draw(st.sampled_from([n for n in (1, 2, 3, length) if length % n == 0])) for length in shape]
        order = draw(st.permutations(range(4)))
        strides = [dense_strides([shape[dim] for dim in order])[order.index(dim)] for dim in range(4)]
        rng, odd_share = draw(st.randoms(use_true_random=False)), draw(st.sampled_from([0, 0.1, 0.9]))
        for start in list(product(*map(range, [0] * 4, shape, cell)))[:150]:
            odd = rng.choice(["absent", "shifted", "other base", "repeated"]) if rng.random() < odd_share else None
            at = 0 if odd == "repeated" else int(np.dot(start, strides)) + 7 * (odd == "shifted")
            write = Strided(tuple(cell), dense_strides(shape), int(np.dot(start, dense_strides(shape))))
            if odd != "absent":
                copies.append(Copy(int(odd == "other base"), Strided(tuple(cell), tuple(strides), at), target, write))
    return copies


@settings(max_examples=150)
@given(scattered().filter(bool), st.integers(1, 3))
def test_a_program_writes_what_its_table_does_and_each_element_once(copies, batch_count):
    batches = [row * batch_count // len(copies) for row in range(len(copies))]
    programs = compile_copies(table(copies, batches))
    assert programs.keys() == set(batches)
    for batch, program in programs.items():
        own = [copy for copy, number in zip(copies, batches, strict=True) if number == batch]
        got, expected = torch.zeros(2, 2, ROOM, dtype=torch.int64)
        run(program, got)
        run(own, expected)
        assert torch.equal(got, expected)
        assert sum(copy.write.numel for copy in program) == sum(copy.write.numel for copy in own)
        assert len(program) <= len(own)


def test_the_experts_of_all_owners_are_one_copy_and_an_odd_one_spoils_nothing():
    copies = [
        Copy(0, Strided((8,), (1,), 1000 * owner + 100 * half + 10 * own), 0, Strided((8,), (1,), 8 * position))
        for position, (owner, own, half) in enumerate(product(range(64), range(3), range(2)))
    ]
    shape = (64, 3, 2, 8)
    merged = Copy(0, Strided(shape, (1000, 10, 100, 1), 0), 0, Strided(shape, (48, 16, 8, 1), 0))
    assert compile_copies(table(copies)) == {0: [merged]}
    even = [Copy(0, Strided((4,), (1,), 50 + 9 * row), 0, Strided((4,), (1,), 20 + 5 * row)) for row in range(6)]
    odd = Copy(0, Strided((4,), (1,), 0), 0, Strided((4,), (1,), 0))
    assert [copy.read.shape for copy in compile_copies(table([odd, *even]))[0]] == [(4,), (6, 4)]


def test_runs_join_across_padding_only_where_it_may_be_copied():
    runs = [Copy(0, Strided((n,), (1,), at), 0, Strided((n,), (1,), at + 1)) for at, n in ((0, 5), (8, 3), (16, 2))]
    assert [copy.read for copy in compile_copies(table(runs), np.array([3, 4, 0]))[0]] == [
        ((11,), (1,), 0),
        runs[2].read,
    ]


CUTS = {
    "whole": lambda t: t,
    "misaligned run": lambda t: t.view(-1)[1:-2],
    "a few rows": lambda t: t[:2, :3, 8:16],
    "columns": lambda t: t[..., 3:9],
    "aligned columns": lambda t: t[..., 8:],
    "transposed": lambda t: t.transpose(0, 2),
    "one element": lambda t: t[1, 2, 3],
    "a column": lambda t: t[1, :, 3:4],
    "nothing": lambda t: t[:0],
}


@pytest.mark.parametrize("dtypes", [*((d, d) for d in ALL_DTYPES), (torch.bfloat16, torch.float32)], ids=str)
def test_every_list_keeps_the_rules_of_torchs_fused_kernel_and_all_arrives(dtypes):
    source = noise((5, 6, 24), dtypes[1], finite=False) if dtypes[0] is dtypes[1] else torch.randn(5, 6, 24)
    targets = [noise(source.shape, dtypes[0], seed=1) for _ in CUTS]
    pairs = [(cut(target), cut(source)) for target, cut in zip(targets, CUTS.values(), strict=True)]
    found = list(launches(pairs))
    for into, parts in found:
        if len(into) > 1:
            assert len({t.dtype for t in into}) == len({t.dtype for t in parts}) == 1
            assert into[0].dtype not in (torch.uint16, torch.uint32, torch.uint64)
            assert all(
                t.stride() == p.stride() == (1,) and t.shape == p.shape for t, p in zip(into, parts, strict=True)
            )
        for target, part in zip(into, parts, strict=True):
            target.numel() and target.copy_(part)
    assert any(len(into) > 1 for into, _ in found)
    assert [fingerprint(target) for target, _ in pairs] == [fingerprint(part.to(dtypes[0])) for _, part in pairs]
    assert sum(t.nbytes for into, _ in found for t in into) == sum(prod(t.shape) * t.itemsize for t, _ in pairs)


def test_aligned_bytes_move_as_words_and_a_conjugate_keeps_its_meaning():
    memory = torch.zeros(2, 100, 64, dtype=torch.uint8)
    (((target,), _),) = launches([(memory[0, :, 8:40], memory[1, :, 16:48])])
    assert (target.dtype, target.shape) == (torch.int64, (100, 4))
    wave = torch.tensor([1 + 2j, 3 - 4j])
    (((target,), (source,)),) = launches([(torch.empty_like(wave), wave.conj())])
    assert target.copy_(source).tolist() == [1 - 2j, 3 + 4j]
