"""The planner alone, its steps carried out on arrays in which every byte tells where it came from."""

import random
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine.layout import dtypes
from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.copies import RING
from checkpoint_engine.layout.demand import Want, demand
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import direct_plan, peers, streamed_plan
from checkpoint_engine.layout.ring import STAGES, place
from tests.test_round_trip import SHAPES, cut, region


def view(memory, span):
    last = span.offset_bytes + sum((count - 1) * stride for count, stride in zip(span.shape, span.strides, strict=True))
    assert span.offset_bytes >= 0 and last < len(memory)
    return np.lib.stride_tricks.as_strided(memory[span.offset_bytes :], span.shape, [8 * s for s in span.strides])


def scatter(rng, forms, ranks):
    """Tensors whose every byte has a number of its own, and each rank's holdings and segment."""
    tensors, count, holdings, segments = {}, 1, [Holdings(segments=1) for _ in range(ranks)], [[] for _ in range(ranks)]
    for index, (shape, dtype) in enumerate(forms):
        code, name = dtypes.CODE_BY_NAME[dtype], f"t{index}"
        nbytes = int(np.prod(shape) * dtypes.ITEMSIZE[code])
        tensors[name] = np.arange(count, count + nbytes).reshape(*shape, dtypes.ITEMSIZE[code])
        count += nbytes
        for box in (box for _ in range(rng.choice([1, 1, 2])) for box in cut(rng, shape, rng.randint(1, 5))):
            rank, data = rng.randrange(ranks), region(tensors[name], *box).ravel().tolist()
            holdings[rank].add(name, holdings[rank].number(Kind(code, shape, *box)), 0, len(segments[rank]))
            segments[rank] += data + [0] * rng.choice([aligned(len(data)) - len(data), 0, 1])
    return tensors, holdings, [np.array(segment, np.int64) for segment in segments]


def carry_out(steps, rings, segments, direct, targets):
    """One step of all ranks. Returns the bytes that each received from the others."""
    received = [[] for _ in steps]
    for rank, step in enumerate(steps):
        rings[rank][step.slot.offset_bytes :][: step.slot.nbytes] = 0
        for segment, source, target in step.reads:
            assert direct or segment == rank
            view(rings[rank], target)[...] = view(segments[segment], source)

    def move(source, sent, rank, taken):
        assert sent.nbytes == taken.nbytes
        received[rank].append(rings[source][sent.offset_bytes :][: sent.nbytes].copy())
        rings[rank][taken.offset_bytes :][: taken.nbytes] = received[rank][-1]

    for source, rank in np.ndindex(len(steps), len(steps)):
        sends = [send for send in steps[source].sends if send.peer == rank]
        for sent, taken in zip(sends, [r for r in steps[rank].receives if r.peer == source], strict=True):
            move(source, sent, rank, taken)
    for parts in zip(*(steps[rank].broadcasts for rank in targets), strict=True):
        (root,) = {part.peer for part in parts}
        for rank, part in zip(targets, parts, strict=True):
            if rank != root:
                move(root, parts[targets.index(root)], rank, part)
    for rank, step in enumerate(steps):
        for _, source, target in step.assemblies:
            view(rings[rank], target)[...] = view(rings[rank], source)
    return [sum(map(len, parts)) for parts in received]


@settings(max_examples=400)
@given(
    forms=st.lists(
        st.tuples(SHAPES.filter(lambda s: np.prod(s) < 3000), st.sampled_from(["U8", "BF16", "F64"])), max_size=8
    ),
    ranks=st.integers(1, 6),
    direct=st.booleans(),
    bucket_bytes=st.sampled_from([1, 300, 4000, 1 << 20]),
    seed=st.integers(0, 1 << 30),
)
def test_every_wanted_element_is_delivered_exactly_once(forms, ranks, direct, bucket_bytes, seed):
    rng = random.Random(seed)
    tensors, holdings, segments = scatter(rng, forms, ranks)
    layout = join("key", holdings)
    catalogue, targets = layout.catalogue, sorted(rng.sample(range(ranks), rng.randint(1, ranks)))
    tastes = [
        {
            name: rng.choice(cut(rng, t.shape[:-1], rng.randint(1, 2)))
            for name, t in tensors.items()
            if rng.random() < 0.8
        }
        for _ in range(2)
    ]
    boxes = {rank: rng.choice(tastes) for rank in targets}
    slices = {
        r: {n: tuple(slice(a, a + b) for a, b in zip(*box, strict=True)) for n, box in boxes[r].items()}
        for r in targets
    }
    wanted = demand(layout, {(rank,): Want.of(catalogue, slices[rank]) for rank in targets})
    assert (np.bincount(wanted.item, wanted.fragments.nbytes, len(wanted.item_bytes)) == wanted.item_bytes).all()

    plan = direct_plan if direct else streamed_plan
    plans = [plan(wanted, rank, bucket_bytes, rng.choice([0, 5000, 1 << 30])) for rank in range(ranks)]
    for rank, of_rank in enumerate(() if direct else plans):
        sent_to = {send.peer for step in of_rank.steps for send in step.sends}
        assert peers(wanted, rank) == (sent_to, {part.peer for step in of_rank.steps for part in step.receives})
    rings, seen, moved = [np.zeros(p.ring_bytes, np.int64) for p in plans], Counter(), np.zeros(ranks, np.int64)
    for steps in zip(*(p.steps for p in plans), strict=True):
        moved += carry_out(steps, rings, segments, direct, targets)
        for rank, step in enumerate(steps):
            table = plans[rank].table
            for row in () if step.bucket is None else range(*table.bounds[step.bucket : step.bucket + 2]):
                name = catalogue.names[table.tensor[row]]
                expected = region(tensors[name], *boxes[rank][name]).ravel()
                memory = rings[rank] if table.memory[row] == RING else segments[table.memory[row]]
                assert (memory[table.offset[row] :][: len(expected)] == expected).all()
                seen[rank, name] += 1
    assert seen == Counter((rank, name) for rank in targets for name in boxes[rank])
    for rank in range(ranks):  # Nothing reaches a rank that its worker does not want, but for padding.
        assert moved[rank] <= aligned(wanted.fragments.nbytes)[wanted.wanted_by(rank)[wanted.item]].sum()


@given(st.lists(st.integers(0, 50), max_size=30), st.integers(0, 200))
def test_a_slot_is_never_shared_with_a_step_that_may_still_be_in_use(sizes, budget):
    slots = place(sizes, budget)
    for index, slot in enumerate(slots):
        assert slot.after <= index
        assert slot.offset_bytes + slot.nbytes <= max(min(budget, STAGES * max(sizes)), slot.nbytes)
        for other in slots[slot.after : index]:
            overlap = min(slot.offset_bytes + slot.nbytes, other.offset_bytes + other.nbytes)
            assert overlap <= max(slot.offset_bytes, other.offset_bytes)


def test_three_stages_overlap_and_all_owners_copy_in_each_step():
    holdings = [Holdings(segments=1) for _ in range(4)]
    for rank, held in enumerate(holdings):
        for index in range(40):
            held.add(f"{rank}.{index}", held.number(Kind.whole(1, (1024,))), 0, 1024 * index)
    layout = join("key", holdings)
    steps = streamed_plan(demand(layout, {(0, 1, 2, 3): Want.everything(layout.catalogue)}), 2, 8192, 1 << 30).steps
    assert [step.slot.after for step in steps] == [max(0, index - 2) for index in range(20)]
    assert {(len(step.reads), tuple(part.peer for part in step.broadcasts)) for step in steps} == {(1, (0, 1, 2, 3))}
