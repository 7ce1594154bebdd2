"""Replicas that differ never arrive as a mix: workers get the first replica's values, or nothing."""

import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Replicate, Shard

from checkpoint_engine.errors import SourceError
from checkpoint_engine.sources.memory.computed import Computed, read
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.store import files, replicas
from tests.support.actors import wait_until
from tests.support.jobs import load
from tests.support.tensors import fingerprints, model, noise

pytestmark = pytest.mark.parametrize("route", ["direct"], indirect=True)


def publish(state, source, **options):
    got = {}
    state.ps.publish("a", source, lambda paths: got.update(load(paths[state.rank][1])), **options)
    state.ps.unregister_checkpoint("a")
    return got


def all_refuse(errors, cause):
    return all(isinstance(error, SourceError) and cause in str(error) for error in errors)


def computed(tensor):
    return Computed(tensor, lambda region: read(tensor, region).clone())


SOURCES = {
    "dict": lambda tensors: tensors,
    "iterator": lambda tensors: iter(tensors.items()),
    "computed": lambda tensors: {name: computed(tensor) for name, tensor in tensors.items()},
    "stack": lambda tensors: {"w0": Stack(list(tensors), torch.stack(list(tensors.values())))},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_replicated_tensors(four, kind):
    def run(state, odd_rank):
        tensors = model(count=4)
        for tensor in tensors.values():
            tensor[-1, -1] += state.rank == odd_rank
        return publish(state, SOURCES[kind](tensors), replicated=True)

    assert four.each(run, None) == [fingerprints(model(count=4))] * 4
    assert all_refuse(four.errors(run, 2), "rank 2 and the first replica have other values, as in 'w2'")
    assert all_refuse(four.errors(run, 0), "ranks 1, 2, 3 and the first replica")


@pytest.mark.slow
def test_norms_and_biases_come_from_the_first_replica(four):
    def tensors(rank):
        return model() | model(1 + rank, shape=(5,), prefix="bias")

    def run(state):
        placed = {k: DTensor.from_local(t, state.meshes[1], [Replicate()]) for k, t in tensors(state.rank).items()}
        return publish(state, tensors(state.rank), replicated=True), publish(state, placed)

    assert four.each(run) == [(fingerprints(tensors(0)),) * 2] * 4


def test_hsdp(four):
    def run(state, odd_rank):
        shards = model(seed=state.rank % 2 + 2 * (state.rank == odd_rank))
        return publish(
            state, {k: DTensor.from_local(t, state.meshes[2], [Replicate(), Shard(0)]) for k, t in shards.items()}
        )

    whole = {name: torch.cat([model(0)[name], model(1)[name]]) for name in model()}
    assert four.each(run, None) == [fingerprints(whole)] * 4
    assert all_refuse(four.errors(run, 3), "rank 3 and the first replica have other values")


def test_registering_compares_too(four):
    def run(state):
        state.ps.register_checkpoint("a", named_tensors=model(state.rank // 3), replicated=True)
        state.ps.gather_metas("a")

    assert all_refuse(four.errors(run), "the replicas differ: rank 3")


@pytest.mark.parametrize("file_system", ["ext4", "nfs4"])
def test_copies_of_a_folder_on_two_hosts(four, tmp_path, file_system):
    """Ranks 0 and 1 open one file at a path, and ranks 2 and 3 another with the same size and modification time."""

    def tensors(step):
        frozen = {f"layers.0.{n}.weight": noise((50_001,), seed=n) for n in range(7)}
        return frozen | {f"layers.0.{n}.weight_bias": torch.full((2,), float(step)) for n in range(6)}

    def register(state):
        with patch.object(files, "host_id", lambda: str(state.rank // 2)), patch.object(files, "file_system") as kind:
            kind.return_value = file_system
            state.ps.register_checkpoint("a", files=tmp_path)

    def deliver(state):
        got = {}
        try:
            with patch.object(replicas, "read_all", wraps=replicas.read_all) as reading:
                state.ps.gather_metas("a")
            state.ps.update("a", lambda paths: got.update(load(paths[state.rank][1])))
        finally:
            state.ps.unregister_checkpoint("a")
        return got, reading.called

    def changed_later():
        """File times are coarse, so the second copy is touched until its time of change is another."""
        os.utime(tmp_path / "new", ns=(0, 0))
        return all(path.stat().st_ctime_ns < (tmp_path / "new").stat().st_ctime_ns for path in tmp_path.glob("model*"))

    def outcomes(*steps):
        for rank, actor in enumerate(four.ranks):
            if rank % (4 // len(steps)) == 0:
                save_file(tensors(steps[rank // 2]), tmp_path / "new")
                wait_until(changed_later)
                (tmp_path / "new").rename(tmp_path / "model.safetensors")
            actor.run(register)
        return four.outcomes(deliver)

    assert all_refuse([error for _, error in outcomes(6, 7)], f"the copies of {tmp_path} differ: ranks 2, 3 read")
    assert outcomes(7, 7) == [((fingerprints(tensors(7)), True), None)] * 4
    assert outcomes(7) == [((fingerprints(tensors(7)), file_system != "nfs4"), None)] * 4
