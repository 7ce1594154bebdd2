"""The planner alone, its steps carried out on arrays in which every byte tells where it came from."""

import random
from collections import Counter
from itertools import product
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_engine.layout.boxes import aligned
from checkpoint_engine.layout.copies import RING, Strided
from checkpoint_engine.layout.demand import demand
from checkpoint_engine.layout.holdings import Holdings, Kind
from checkpoint_engine.layout.layout import join
from checkpoint_engine.layout.plan import direct_plan, streamed_plan
from checkpoint_engine.layout.regions import Region
from checkpoint_engine.layout.ring import SPACING_SHARE, STAGES, place
from checkpoint_engine.layout.steps import Merging, merged_steps, merging, streamed_steps
from checkpoint_engine.layout.transfers import Topology, links
from checkpoint_engine.layout.wants import Want, fragment_mask
from checkpoint_engine.transports.budget import Budget
from tests.layout.support import scatter, view
from tests.support.tilings import SHAPES, cut, region


def carry_out(steps, rings, segments, direct, targets, topology):
    """One step of all ranks. Returns the bytes that each received from the others."""
    received, hosts = [[] for _ in steps], topology.hosts
    for rank, step in enumerate(steps):
        rings[rank][step.slot.offset_bytes :][: step.slot.nbytes] = 0
        for segment, source, _, target in step.reads:
            assert direct or segment == rank
            view(rings[rank], target)[...] = view(segments[segment], source)

    def move(source, sent, rank, taken):
        assert sent.nbytes == taken.nbytes
        received[rank].append(rings[source][sent.offset_bytes :][: sent.nbytes].copy())
        rings[rank][taken.offset_bytes :][: taken.nbytes] = received[rank][-1]

    for stage in ("between_hosts", "within_host"):
        exchanges = [getattr(step.traffic, stage) for step in steps]
        entered = Counter()
        for source, rank in np.ndindex(len(steps), len(steps)):
            sends = [send for send in exchanges[source].sends if send.peer == rank]
            for sent, taken in zip(sends, [r for r in exchanges[rank].receives if r.peer == source], strict=True):
                move(source, sent, rank, taken)
                assert (hosts[source] == hosts[rank]) == (stage == "within_host")
                if hosts[source] != hosts[rank]:
                    entered[hosts[rank], source, sent.offset_bytes] += 1
        assert set(entered.values()) <= ({1} if stage == "between_hosts" else set())
    if steps[targets[0]].traffic.broadcasts and not topology.broadcast_knows_hosts:
        assert len({hosts[rank] for rank in targets}) in (1, len(targets))
    for parts in zip(*(steps[rank].traffic.broadcasts for rank in targets), strict=True):
        (root,) = {part.peer for part in parts}
        for rank, part in zip(targets, parts, strict=True):
            if rank != root:
                move(root, parts[targets.index(root)], rank, part)
    for rank, step in enumerate(steps):
        for _, source, _, target in step.assemblies:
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
    topology = Topology([rng.choice("abc") for _ in range(ranks)], rng.random() < 0.5)
    tastes = [
        {
            (name, tuple(map(tuple, rng.choice(cut(rng, t.shape[:-1], rng.randint(1, 2))))))
            for name, t in tensors.items()
            for _ in range(rng.choice([0, 1, 1, 1, 3]))
        }
        for _ in range(rng.randint(1, 3))
    ]
    boxes = {rank: rng.choice(tastes) for rank in targets}
    wants = {
        (rank,): Want.of_regions(
            catalogue, [(catalogue.index[name], Region(*box)) for name, box in boxes[rank]]
        ).encoded
        for rank in targets
    }
    assembled = [[number for number in range(len(catalogue)) if rng.random() < 0.5] for _ in range(ranks)]
    masks = [fragment_mask(catalogue, of_rank) for of_rank in assembled]
    demands, plans = [demand(layout, wants, rank, None, masks[rank]) for rank in range(ranks)], []
    step_of = streamed_steps(demands[0].totals, bucket_bytes, holds_layers=False)
    for rank, of_rank in enumerate(demands):
        fragments, wanted = of_rank.fragments, of_rank.wanted
        assert (np.bincount(of_rank.item, fragments.nbytes, len(wanted)) == of_rank.item_bytes)[wanted].all()
        assert (wanted[of_rank.item] | (fragments.owner == rank)).all()  # It knows no more than concerns it.
        budget = rng.choice([0, 5000, 1 << 30])
        plans.append(
            direct_plan(of_rank, bucket_bytes, budget) if direct else streamed_plan(of_rank, topology, step_of, budget)
        )
        largest = max(bucket_bytes, of_rank.totals.room.max(initial=0))
        spaced = min(budget // STAGES, largest * (1 + SPACING_SHARE))
        assert all(step.slot.nbytes <= max(largest, spaced) for step in plans[-1].steps)
        for stage, side in () if direct else product(("between_hosts", "within_host"), ("sends", "receives")):
            used = {part.peer for step in plans[-1].steps for part in getattr(getattr(step.traffic, stage), side)}
            assert used == {part.peer for part in getattr(getattr(links(of_rank, topology), stage), side)}
    rings, seen, moved = [np.zeros(p.ring_bytes, np.int64) for p in plans], Counter(), np.zeros(ranks, np.int64)
    for steps in zip(*(p.steps for p in plans), strict=True):
        moved += carry_out(steps, rings, segments, direct, targets, topology)
        for rank, step in enumerate(steps):
            table = plans[rank].table
            for row in () if step.bucket is None else range(*table.bounds[step.bucket : step.bucket + 2]):
                name = catalogue.names[table.tensor[row]]
                box = tuple(tuple(side[row, : tensors[name].ndim - 1].tolist()) for side in (table.start, table.size))
                expected, where = region(tensors[name], *box), (table.size[row].tolist(), table.stride[row].tolist())
                memory = rings[rank] if table.memory[row] == RING else segments[table.memory[row]]
                if table.tensor[row] in assembled[rank]:
                    assert (name, box) in boxes[rank]
                    assert (memory[table.offset[row] :][: expected.size] == expected.ravel()).all()
                elif expected.size:
                    assert (view(memory, Strided.of_bytes(table.offset[row], *where)).ravel() == expected.ravel()).all()
                seen.update((rank, byte) for byte in expected.ravel().tolist() or [name])
    wanted_bytes = ((rank, name, region(tensors[name], *box)) for rank in targets for name, box in boxes[rank])
    assert seen == Counter(
        (rank, byte) for rank, name, data in wanted_bytes for byte in data.ravel().tolist() or [name]
    )
    for rank, of_rank in enumerate(demands):  # Nothing reaches a rank that its worker does not want, but for padding.
        assert moved[rank] <= aligned(of_rank.fragments.nbytes)[of_rank.wanted[of_rank.item]].sum()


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
    wanted = demand(layout, {(0, 1, 2, 3): b""}, 2)
    steps = streamed_plan(wanted, Topology("aaaa", False), streamed_steps(wanted.totals, 8192, False), 1 << 30).steps
    assert [step.slot.after for step in steps] == [max(0, index - 2) for index in range(20)]
    assert {(len(step.reads), tuple(part.peer for part in step.traffic.broadcasts)) for step in steps} == {
        (1, (0, 1, 2, 3))
    }


def experts_on(ranks, layers):
    """Each rank has two experts of every layer, and its rows of a tensor that only one of four workers wants."""
    holdings, used = [Holdings(segments=1) for _ in range(ranks)], [0] * ranks
    for layer, (rank, held) in product(range(layers), enumerate(holdings)):
        kinds = {f"layers.{layer}.q": Kind(1, (ranks, 64), (rank, 0), (1, 64))}
        kinds |= {f"layers.{layer}.experts.{2 * rank + own}.down": Kind.whole(1, (16, 256)) for own in range(2)}
        for name, kind in kinds.items():
            held.add(name, held.number(kind), 0, used[rank])
            used[rank] += aligned(kind.nbytes)
    layout, wants = join("key", holdings), {}
    for worker in range(4):
        rows, columns = slice(worker * ranks // 4, (worker + 1) * ranks // 4), slice(64 * worker, 64 * worker + 64)
        regions = {name: rows if name.endswith("q") else (slice(None), columns) for name in layout.catalogue.names}
        wants[tuple(range(worker, ranks, 4))] = Want.of(layout.catalogue, regions).encoded
    return demand(layout, wants, 1, None, fragment_mask(layout.catalogue, []))


def test_steps_are_whole_layers_and_every_owners_experts_lie_at_even_distances():
    wanted = experts_on(16, 40)
    merged = merging(wanted, 100_000, holds_layers=True)
    plan = streamed_plan(wanted, Topology("a" * 16, True), merged_steps(wanted.totals, 100_000, True, merged), 1 << 30)
    names = np.array(wanted.totals.layout.catalogue.names)[plan.table.tensor]
    assert (merged.layers, len(plan.steps)) == (2, 20)
    assert not any(step.assemblies for step in plan.steps)
    for layer in range(40):
        rows = np.char.startswith(names, f"layers.{layer}.experts")
        assert set(plan.table.bucket[rows]) == {layer // 2}
        assert len(set(np.diff(plan.table.offset[rows][::2]))) == 1


def test_a_layer_that_is_larger_than_a_bucket_stays_whole_if_a_lone_slot_can_take_it():
    wanted = experts_on(16, 4)
    assert [merging(wanted, 5000, True, lone_bytes).layers for lone_bytes in (0, 20_000, 50_000)] == [0, 0, 1]


def test_workers_with_experts_of_their_own_finish_a_layer_together_only_if_it_is_one_step():
    sliced = experts_on(16, 4)
    layout, names = sliced.totals.layout, sliced.totals.layout.catalogue.names
    halves = {(rank,): Want.of(layout.catalogue, dict.fromkeys(names[rank::2])).encoded for rank in range(2)}
    own_experts = [demand(layout, halves, rank) for rank in range(3)]
    for lone_bytes, together in ((5000, False), (1 << 20, True)):
        agreed = Merging.agreed([merging(of_rank, 5000, True, lone_bytes) for of_rank in own_experts])
        assert agreed.finishes_layers_together == together
        assert merging(sliced, 5000, True, lone_bytes).finishes_layers_together


def test_steps_are_merged_as_far_as_each_ranks_slices_fit_a_bucket():
    holdings = [Holdings(segments=1) for _ in range(8)]
    for index in range(400):
        held = holdings[index % 8]
        held.add(f"layer.{index // 8}.{index % 8}", held.number(Kind.whole(1, (1024,))), 0, 1024 * (index // 8))
    layout = join("key", holdings)
    eighths = [dict.fromkeys(layout.catalogue.names, slice(128 * rank, 128 * rank + 128)) for rank in range(8)]
    wanted = demand(layout, {(rank,): Want.of(layout.catalogue, eighths[rank]).encoded for rank in range(8)}, 3)
    step_of = streamed_steps(wanted.totals, 4096, holds_layers=True)
    count = merging(wanted, 4096, holds_layers=True).steps
    steps = streamed_plan(wanted, Topology("a" * 8, False), step_of // count, 1 << 30).steps
    assert count >= 4
    assert 3000 < max(step.slot.nbytes for step in steps) <= 4096


def test_the_ring_leaves_the_loader_what_it_needs_but_never_shrinks_to_nothing():
    def ring_bytes(free_bytes, reserve_bytes):
        totals = SimpleNamespace(total_bytes=100 << 30, largest_bytes=1 << 20)
        gpu = SimpleNamespace(torch_device=SimpleNamespace(type="cuda"))
        rings = SimpleNamespace(mem_fraction=0.9, device=gpu, free_bytes=lambda wanted: free_bytes)
        budget = Budget(totals, SimpleNamespace(bucket_bytes=None), rings, reserve_bytes).measured()
        return budget.ring_bytes(budget.bucket_bytes)

    assert ring_bytes(10 << 30, 0) > 6 << 30
    assert 1 << 30 <= ring_bytes(10 << 30, 8 << 30) <= 2 << 30
    assert ring_bytes(10 << 30, 12 << 30) == 192 << 20
