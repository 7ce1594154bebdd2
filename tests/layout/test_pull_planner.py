"""The plans of owners and readers, carried out on arrays in which every byte tells where it came from."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine.layout import pulling
from checkpoint_engine.layout.copies import Strided
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import packed_plan
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.ring import STAGES
from checkpoint_engine.layout.steps import streamed_steps
from checkpoint_engine.layout.wants import Want, fragment_mask
from tests.layout.support import scatter, view
from tests.support.tilings import SHAPES, cut, region


@pytest.mark.slow
@settings(max_examples=150)
@given(
    forms=st.lists(
        st.tuples(SHAPES.filter(lambda s: np.prod(s) < 3000), st.sampled_from(["U8", "BF16", "F64"])), max_size=6
    ),
    ranks=st.integers(1, 4),
    bucket_bytes=st.sampled_from([100, 700, 1 << 20]),
    packs_early=st.booleans(),
    seed=st.integers(0, 1 << 30),
)
def test_a_reader_gets_its_regions_however_early_or_late_the_owners_pack(forms, ranks, bucket_bytes, packs_early, seed):
    rng = random.Random(seed)
    tensors, holdings, segments = scatter(rng, forms, ranks)
    layout, shares = join("key", holdings), rng.randint(1, 3)
    catalogue = layout.catalogue

    def some_regions():
        for name, tensor in tensors.items():
            for _ in range(rng.choice([0, 1, 1, 3])):
                yield catalogue.index[name], Region(*map(tuple, rng.choice(cut(rng, tensor.shape[:-1], 2))))

    wants = list(dict.fromkeys(Want.of_regions(catalogue, some_regions()).encoded for _ in range(3)))
    mask = fragment_mask(catalogue, [number for number in range(len(catalogue)) if rng.random() < 0.5])
    parties = [*range(ranks), pulling.FIRST_READER]
    demands = [pulling.pull_demand(layout, wants, party, None, mask) for party in parties]
    step_of = streamed_steps(demands[0].totals, bucket_bytes, holds_layers=False)
    packed = [packed_plan(demand, step_of, STAGES * bucket_bytes) for demand in demands]
    of_owners = pulling.join_parts([pulling.encode_parts(parts) for _, parts in packed[:-1]])
    chunks = pulling.chunk_counts(of_owners, len(packed[0][0].steps), bucket_bytes)
    *owners, reader = plans = [pulling.in_chunks(*planned, chunks) for planned in packed]
    *rings, own_ring = (np.zeros(plan.ring_bytes, np.int64) for plan in plans)
    unpacked, got = [list(enumerate(plan.steps)) for plan in owners], 0

    runs_by_step = pulling.runs_by_step(packed[-1][1], of_owners, chunks)
    for number, (step, runs) in enumerate(zip(reader.steps, runs_by_step, strict=True)):
        for ring, steps in zip(rings, unpacked, strict=True):
            while steps and (steps[0][1].slot.after if packs_early else steps[0][0]) <= number:
                for segment, source, _, target in steps.pop(0)[1].reads:
                    view(ring, target)[...] = view(segments[segment], source)
        for member in range(shares):
            for owner, source, target, nbytes in zip(*runs.share(member, shares), strict=True):
                own_ring[target : target + nbytes] = rings[owner][source : source + nbytes]
        for _, source, _, target in step.assemblies:
            view(own_ring, target)[...] = view(own_ring, source)
        table = reader.table
        for row in () if step.bucket is None else range(*table.bounds[step.bucket : step.bucket + 2]):
            tensor = tensors[catalogue.names[table.tensor[row]]]
            expected = region(tensor, *(side[row, : tensor.ndim - 1].tolist() for side in (table.start, table.size)))
            where = Strided.of_bytes(table.offset[row], table.size[row].tolist(), table.stride[row].tolist())
            assert not expected.size or (view(own_ring, where).ravel() == expected.ravel()).all()
            got += expected.size
    assert got == pulling.wanted_bytes(demands[0].totals, wants[0]).sum()


def test_replicas_relay_only_where_the_owners_links_are_the_limit():
    assert pulling.relaying_pays([100] * 4, owners=1)
    assert pulling.relaying_pays([50] * 64, owners=8)
    assert not pulling.relaying_pays([50] * 64, owners=64)
