"""Patches, without any server."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.formats import patching


def changed(count, itemsize, fraction, seed=0):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 256, (count, itemsize), np.uint8)
    new, at = old.copy(), rng.random(count) < fraction
    new[at] = rng.integers(0, 256, new[at].shape, np.uint8)
    return patching.Patched(old.reshape(-1), new.reshape(-1), itemsize)


def applied(patch, spans):
    blank = [span._replace(new=np.zeros_like(span.new)) for span in spans]
    patching.apply(patch, blank)
    return [span.new.tobytes() for span in blank]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1, 9, 300, 20_001, 1 << 16]),
            st.sampled_from([1, 2, 4, 8, 16]),
            st.sampled_from([0, 0.001, 0.07, 0.2, 1]),
        ),
        max_size=6,
    ),
    st.integers(0, 1 << 30),
)
def test_what_a_patch_covers_comes_back_and_is_larger_than_it(forms, seed):
    spans = [changed(*form, seed) for form in forms]
    covered, patch = patching.encode(spans)
    inside = [span for span, yes in zip(spans, covered, strict=True) if yes]
    assert bool(patch) == bool(inside)
    if patch:
        assert len(patch) < sum(len(span.new) for span in inside)
        assert applied(patch, inside) == [span.new.tobytes() for span in inside]


def test_a_long_span_is_patched_in_place_in_little_memory():
    span = changed(9_000_001, 2, 0.01)
    tracemalloc.start()
    covered, patch = patching.encode([span])
    patching.apply(patch, [span._replace(new=span.old)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert covered == [True]
    assert np.array_equal(span.old, span.new)
    assert peak < len(span.new) / 3


@pytest.mark.parametrize("period", [4, 64, 896, 4096, 8192, 1 << 19])
@pytest.mark.parametrize(("fraction", "covered"), [(0.3, True), (0.5, False), (1, False)])
def test_changes_in_rows_or_columns_are_patched_up_to_a_third(period, fraction, covered):
    old = np.zeros(1 << 19, np.uint16)
    new = old + (np.arange(len(old)) % period < int(period * fraction))
    assert patching.encode([patching.Patched(old.view(np.uint8), new.view(np.uint8), 2)])[0] == [covered]


def test_small_steps_of_either_sign_take_few_bits_and_wrap_around():
    old = np.tile(np.array([0, 0xFFFF, 0x7FFF, 0x8000, 0x7FC1], np.uint16), 100_000)
    new, rng = old.copy(), np.random.default_rng(0)
    at = rng.choice(len(old), 5000, replace=False)
    new[at] += rng.choice(np.array([1, 0xFFFF], np.uint16), len(at))
    span = patching.Patched(old.view(np.uint8), new.view(np.uint8), 2)
    _, patch = patching.encode([span])
    assert len(patch) < 1.5 * len(at)  # A gap takes a byte; a step, if all its bits were sent, two.
    assert applied(patch, [span]) == [new.tobytes()]


def test_a_damaged_patch_is_refused_or_stays_within_its_spans():
    spans = [changed(400, 2, 0.05)]
    _, patch = patching.encode(spans)
    for bad in (*(patch[:length] for length in range(len(patch))), patch + b"\0"):
        with pytest.raises(ProtocolError, match="malformed delta"):
            applied(bad, spans)
    with pytest.raises(ProtocolError, match="beyond the end"):
        applied(patch, [changed(100, 2, 0)])
    with pytest.raises(ProtocolError, match="format 2"):
        applied(patch[:3] + b"\2" + patch[4:], spans)
    refused = 0
    for place in range(len(patch)):
        try:
            applied(patch[:place] + bytes([patch[place] ^ 0xFF]) + patch[place + 1 :], spans)
        except ProtocolError:
            refused += 1
    assert refused > 40


def fixture_spans():
    olds = [np.arange(1000).astype(f"<u{width}") for width in (2, 1, 8, 4, 2)]
    news = [np.where(np.arange(1000) % 331 == 5, ~old, old) for old in olds]
    return [
        patching.Patched(old.view(np.uint8), new.view(np.uint8), old.itemsize)
        for old, new in zip(olds, news, strict=True)
    ]


def test_a_patch_of_format_1_still_applies():
    patch = (Path(__file__).parent / "fixtures/delta-1.bin").read_bytes()
    assert applied(patch, fixture_spans()) == [span.new.tobytes() for span in fixture_spans()]
