"""An update delivers what was registered, or raises."""

import os
import random
import time

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import Piece, errors, update_weights_from_ipc
from checkpoint_engine.cli.bench.measuring import resident_bytes
from checkpoint_engine.transports.ring import sender
from tests.support.actors import resources
from tests.support.files import write_folder
from tests.support.jobs import delivered, update
from tests.support.tensors import fingerprints, model, noise


def gathered(ps, name, **source):
    ps.register_checkpoint(name, **source)
    ps.gather_metas(name)


def test_a_flipped_bit_in_the_store_is_caught_and_named(job, route):
    pair = job(2, route)
    pair.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    pair.update("a", verify=True)
    assert [(worker.version, worker.verified) for worker in pair.reports[0].workers] == [
        (pair.reports[1].version, True)
    ] * 2

    def flip(state):
        checkpoint = state.ps._runtime.registry.entries["a"].part
        checkpoint.segments[0].memory[checkpoint.holdings.offset[5] + 77] ^= 4

    pair.ranks[1].run(flip)
    for error in pair.errors(update, "a", verify=True):
        assert "VerificationError: the bytes of 'r1.5' differ" in str(error)


def test_a_flipped_bit_in_the_ring_is_caught_and_never_loaded(ps, monkeypatch):
    monkeypatch.setenv("PS_ROUTE", "streamed")
    from_segments, loaded = sender.from_segments, []

    def flipping(plan, segment, ring):
        def copy_in(step, stream):
            from_segments(plan, segment, ring)(step, stream)
            ring[64 * 33 * 2 + 1] ^= 128

        return copy_in

    monkeypatch.setattr(sender, "from_segments", flipping)
    gathered(ps, "a", named_tensors=model())
    with pytest.raises(errors.WorkerError, match="the bytes of 'w1' differ"):
        ps.update("a", lambda paths: update_weights_from_ipc(None, paths[0][1], run=loaded.extend), verify=True)
    assert not loaded


def test_two_files_that_differ_are_named(ps, tmp_path, shm):
    save_file(model(0), tmp_path / "a.safetensors")
    save_file({**model(0), "w7": model(1)["w7"]}, shm / "b.safetensors")
    with pytest.raises(
        errors.SourceError, match=r"'w7' is given twice with different bytes.*a.safetensors.*b.safetensors"
    ):
        gathered(ps, "a", files=[tmp_path / "a.safetensors", shm / "b.safetensors"])
    with pytest.raises(errors.UsageError, match="has not been gathered"):
        delivered(ps, "a")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lambda rank: {"w": noise((9,), seed=rank)}, "tensor 'w' is given twice with different bytes, on ranks 0, 1"),
        (lambda rank: {"w": torch.ones(2 + rank)}, "tensor 'w' is F32 [2] on rank 0 but F32 [3] on rank 1"),
        (
            lambda rank: {"w": Piece(torch.ones(2, 3), (3 * rank, 0), (5, 3))},
            "no rank holds region [2:3, 0:3] of tensor 'w'",
        ),
        (
            lambda rank: {"w": Piece(torch.full((3, 3), rank), (0, 2 * rank), (3, 5))},
            "'w', region [0:3, 2:3] is given twice",
        ),
    ],
)
def test_ranks_that_contradict_each_other(job, tensors, cause):
    for error in job(2).errors(lambda state: gathered(state.ps, "a", named_tensors=tensors(state.rank))):
        assert isinstance(error, errors.SourceError)
        assert cause in str(error)


def test_twins_are_compared_in_every_step_of_one_layout(job):
    pair = job(2)
    pair.register("same", lambda rank: model())
    assert all(
        isinstance(e, errors.SourceError)
        for e in pair.errors(lambda s: gathered(s.ps, "b", named_tensors=model(s.rank)))
    )


def test_replicated_tensors_must_be_on_every_rank(job):
    raised = job(2).errors(lambda s: gathered(s.ps, "a", named_tensors=model(count=5 + s.rank), replicated=True))
    assert all(isinstance(error, errors.DisagreementError) and "replicated=True" in str(error) for error in raised)


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_random_calls_against_a_model(job, route, seed):
    pair, rng = job(2, route), random.Random(seed)
    registered, fresh, updates = [{}, {}], set(), 0  # By rank, from names to recipes; names with a current manifest.

    def tensors(rank, recipe):
        layout, values = recipe
        return model(values, 2 + layout, (7 + layout % 2, 300 * layout), prefix=f"r{rank}.{layout // 2}.")

    for step in range(250):
        name, verb = rng.choice("abc"), rng.choice(["register", "register", "unregister", "gather", "update", "update"])
        ranks = rng.choice([[0], [1], [0, 1], [0, 1]])
        if verb == "register":
            for rank in (rank for rank in ranks if name not in registered[rank]):
                recipe = registered[rank][name] = (rng.randrange(4), step)
                options = {"named_tensors": tensors(rank, recipe), "use_shared_memory_pool": rng.random() < 0.7}
                pair.ranks[rank].run(lambda state, n=name, o=options: state.ps.register_checkpoint(n, **o))
                fresh.discard(name)
        elif verb == "unregister":
            for rank in ranks:
                pair.ranks[rank].run(lambda s, n=name, force=step % 5 == 0: s.ps.unregister_checkpoint(n, force))
                registered[rank].pop(name, None)
            fresh.discard(name)
        elif verb == "gather":
            pair.each(lambda state, n=name: state.ps.gather_metas(n))
            fresh.add(name)
        elif name in fresh and any(name in held for held in registered):
            parts = [tensors(rank, held[name]) for rank, held in enumerate(registered) if name in held]
            expected = fingerprints({key: tensor for part in parts for key, tensor in part.items()})
            assert pair.update(name, ranks=ranks) == [expected if rank in ranks else None for rank in (0, 1)]
            updates += 1
        else:
            assert all(isinstance(error, errors.UsageError) for error in pair.errors(update, name))
    assert updates > 10


def test_the_version_stays_until_the_checkpoint_changes(ps):
    def version():
        ps.gather_metas("a")
        return ps.update("a", lambda paths: update_weights_from_ipc(None, paths[0][1], run=len)).version

    ps.register_checkpoint("a", named_tensors=model())
    first = version()
    assert version() == first
    ps.unregister_checkpoint("a")
    ps.register_checkpoint("a", named_tensors=model())
    assert version() != first


@pytest.mark.parametrize("source", ["pool", "shm"])
def test_a_loader_may_write_to_its_inputs_and_keep_them(ps, route, source, shm):
    kept = []

    def vandal(weights):
        for _, tensor in weights:
            kept.append(tensor.zero_().t_())

    for seed in range(3):
        save_file(model(seed), shm / "a.safetensors")
        options = {"named_tensors": model(seed), "use_shared_memory_pool": True}
        gathered(ps, "a", **(options if source == "pool" else {"files": [shm / "a.safetensors"]}))
        ps.update("a", lambda paths: update_weights_from_ipc(None, paths[0][1], run=vandal))
        assert delivered(ps, "a") == fingerprints(model(seed))
        for tensor in kept:
            tensor.fill_(1)
        assert delivered(ps, "a") == fingerprints(model(seed))
        ps.unregister_checkpoint("a")
    ps.close()
    assert len(fingerprints({str(index): tensor for index, tensor in enumerate(kept)})) == 36  # All still readable.


@pytest.mark.parametrize("change", [os.unlink, lambda path: save_file(model(1), path)], ids=["deleted", "replaced"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_mapped_file_that_goes_away_still_delivers(ps, route, shm, change, as_folder):
    path = next(write_folder(shm, model(), 1, index=False).iterdir())
    ps.register_checkpoint("a", files=[shm if as_folder else path])
    change(path)
    ps.gather_metas("a")
    assert delivered(ps, "a") == fingerprints(model())


def rewrite(path):
    before = path.stat().st_mtime_ns
    while path.stat().st_mtime_ns == before:
        with open(path, "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"oops")


@pytest.mark.parametrize("change", [rewrite, lambda path: os.truncate(path, 10)], ids=["rewritten", "truncated"])
def test_a_mapped_file_that_changes_in_place_is_an_error(job, route, shm, change):
    save_file(model(), path := shm / "a.safetensors")
    pair = job(2, route)
    pair.each(lambda state: gathered(state.ps, "a", files=[path] * state.rank))
    assert pair.update("a") == [fingerprints(model())] * 2
    change(path)
    for error in pair.errors(update, "a"):
        assert f"{path} was rewritten or truncated in place" in str(error)
        assert set(error.workers.values()) <= {"untouched"}


@pytest.mark.slow
def test_two_jobs_stay_exact_and_flat_over_many_updates(job):
    """Subsets change, a rank is late, and the jobs run at once on one host, one on each route."""

    def run(state, base):
        rng, sizes = random.Random(base), []
        for step in range(200):
            ranks, late = rng.sample(range(3), rng.randint(1, 3)), rng.randrange(3)
            if state.rank == late:
                time.sleep(0.002)
            parts = [model(base + step + rank, 2, (100, 100), prefix=f"r{rank}.") for rank in range(3)]
            state.ps.register_checkpoint("a", named_tensors=parts[state.rank], use_shared_memory_pool=step % 4 > 0)
            state.ps.gather_metas("a")
            expected = fingerprints({name: tensor for part in parts for name, tensor in part.items()})
            assert update(state, "a", ranks=ranks)[0] == (expected if state.rank in ranks else None)
            state.ps.unregister_checkpoint("a")
            if step in (79, 199):
                usage = lambda state: (resident_bytes(), *resources(state))  # noqa: E731
                sizes.append((usage(state), state.worker.run(usage)))
        return sizes

    jobs = [job(3, "direct"), job(3, "streamed")]
    replies = [rank.submit(run, 1000 * number) for number, trio in enumerate(jobs) for rank in trio.ranks]
    for early, late in (reply.result() for reply in replies):
        for before, after in zip(early, late, strict=True):
            assert after[0] - before[0] < 6e6
            assert all(now - then <= 12 for now, then in zip(after[1:], before[1:], strict=True)), (before, after)


def test_a_folder_that_is_replaced_between_two_ranks_registers_is_not_mixed(job, tmp_path):
    pair, path = job(2), tmp_path / "model.safetensors"
    for rank, actor in enumerate(pair.ranks):
        bulk = {name: noise((100_000,)) for name in "ac"}
        save_file({**bulk, "a.norm": torch.ones(2) * rank, "c.norm": torch.ones(2) * rank, "d": noise((7000,))}, path)
        os.utime(path, ns=(rank, rank))
        actor.run(lambda state: state.ps.register_checkpoint("a", files=[tmp_path]))
    assert all(f"the copies of {tmp_path} differ" in str(e) for e in pair.errors(lambda s: s.ps.gather_metas("a")))
