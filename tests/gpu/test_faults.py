"""Updates that fail, on one GPU. Memory must outlast its users, and be freed after them."""

import time

import pytest
import torch

from checkpoint_engine import update_weights_from_ipc
from checkpoint_engine.cluster.groups import Group
from checkpoint_engine.devices.nccl import Nccl
from checkpoint_engine.errors import PeerDiedError, RemoteError, WorkerError
from tests.support.actors import ActorDied, wait_until
from tests.support.gpu_rig import await_aborts
from tests.support.jobs import update
from tests.support.tensors import fingerprints, part


def rings(actor):
    return actor.run(lambda state: state.ledger.held("malloc"))


def dawdle(state, address, folder):
    """Stay in the first bucket until told to go on, then read it. What was read is left in `state`."""

    def run(weights):
        (folder / "loading").touch()
        wait_until((folder / "go").exists, "leave to go on")
        state.read = fingerprints(weights)

    update_weights_from_ipc(None, address, run=run)


def start_slow_update(job, folder):
    """Returns, once the worker is in its loader, the replies of the rank and of the worker."""

    def run(state):
        def req_func(paths):
            (folder / "address.new").write_text(paths[0][1])
            (folder / "address.new").rename(folder / "address")
            wait_until(lambda: (folder / "fail").exists() or (folder / "go").exists())
            if (folder / "fail").exists():
                raise OSError("the engine has gone")

        state.ps.update("a", req_func)

    rank = job.ranks[0].submit(run)
    wait_until((folder / "address").exists, "the address")
    worker = job.workers[0].submit(dawdle, (folder / "address").read_text(), folder)
    wait_until((folder / "loading").exists, "the loader")
    return rank, worker


def test_a_loader_fails_with_reads_queued(rig):
    job = rig.job(1)
    job.register("a", part)

    def take(state, address):
        def run(weights):
            for _, tensor in weights:
                torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
            raise KeyError("no such layer")

        update_weights_from_ipc(None, address, run=run)

    with pytest.raises(WorkerError, match="no such layer"):
        job.each(lambda state: state.ps.update("a", lambda paths: state.worker.run(take, paths[0][1])))
    assert rings(job.ranks[0]) == 0
    assert job.update("a") == [fingerprints(part(0))]


def test_the_ring_outlasts_a_worker_that_is_still_loading(rig, tmp_path):
    job = rig.job(1)
    job.register("a", part)
    rank, worker = start_slow_update(job, tmp_path)
    (tmp_path / "fail").touch()
    with pytest.raises(RemoteError, match="the engine has gone"):
        rank.result()
    assert rings(job.ranks[0]) == 1
    (tmp_path / "go").touch()
    with pytest.raises(RemoteError):
        worker.result()
    read = job.workers[0].run(lambda state: state.read)
    assert read
    assert read.items() <= fingerprints(part(0)).items()
    assert job.update("a") == [fingerprints(part(0))]
    assert rings(job.ranks[0]) == 0


def test_a_killed_worker_leaves_no_ring_and_another_takes_its_place(rig, tmp_path):
    job = rig.job(1)
    job.register("a", part)
    rank, worker = start_slow_update(job, tmp_path)
    rig.kill(job.workers[0])
    with pytest.raises(PeerDiedError, match="the worker of rank 0"):
        rank.result()
    assert isinstance(worker.outcome()[1], ActorDied)
    (tmp_path / "go").touch()
    job.each(lambda state, worker: setattr(state, "worker", worker), rig.process())
    assert job.update("a") == [fingerprints(part(0))]
    assert rings(job.ranks[0]) == 0


def test_the_worker_of_a_killed_rank_takes_an_update_from_a_new_one(rig, tmp_path):
    job = rig.job(1)
    job.register("a", part)
    rank, worker = start_slow_update(job, tmp_path)
    rig.kill(job.ranks[0])
    assert isinstance(rank.outcome()[1], ActorDied)
    (tmp_path / "go").touch()
    with pytest.raises(PeerDiedError, match="rank 0"):
        worker.result()
    second = rig.job(1, workers=job.workers)
    second.register("a", lambda rank: part(5))
    assert second.update("a") == [fingerprints(part(5))]


def strand_rank_0(state, folder):
    """At the next broadcast, rank 0 goes in. Rank 1 stays out, and raises when told to."""
    real = Group.broadcast

    def broadcast(group, parts):
        Group.broadcast = real
        (folder / f"reached-{state.rank}").touch()
        if state.rank == 0:
            return real(group, parts)
        wait_until((folder / "fail").exists)
        raise ValueError("rank 1 is not coming")

    Group.broadcast = broadcast


@pytest.mark.parametrize("killed", [False, True])
def test_a_stuck_collective_is_aborted_and_the_process_lives(rig, tmp_path, killed):
    device, job = rig.device, rig.job(2)
    job.register("a", part)
    everything = fingerprints({**part(0), **part(1)})
    assert job.update("a") == [everything] * 2
    job.each(strand_rank_0, tmp_path)
    replies = [rank.submit(update, "a") for rank in job.ranks]
    wait_until(lambda: len(list(tmp_path.glob("reached-*"))) == 2, "the broadcast")
    start = time.monotonic()
    if killed:
        rig.kill(job.ranks[1])
    else:
        (tmp_path / "fail").touch()
    errors = [reply.outcome()[1] for reply in replies]
    assert isinstance(errors[0], PeerDiedError if killed else RemoteError)
    assert "rank 1" in str(errors[0])
    print(f"the stranded rank raised after {replies[0].finished_at - start:.2f} s")

    job.ranks[0].run(await_aborts)
    job.ranks[0].run(lambda state: torch.cuda.synchronize(device))
    assert job.ranks[0].run(lambda state: int(torch.ones(3, device=device).sum())) == 3
    if not killed:
        assert job.update("a") == [everything] * 2


def test_an_abort_while_nccl_links_up_leaves_no_thread_and_no_ring(rig, tmp_path):
    job = rig.job(2)
    job.register("a", part)
    everything = fingerprints({**part(0), **part(1)})
    assert job.update("a") == [everything] * 2

    def strand_rank_0_at_its_first_receive(state):
        real_exchange, real_await = Group.exchange, Nccl._await_host_side

        def await_link(backend):
            Nccl._await_host_side = real_await
            (tmp_path / "linking").touch()
            real_await(backend)

        def exchange(group, *transfers):
            Group.exchange = real_exchange
            if state.rank == 0:
                Nccl._await_host_side = await_link
                return real_exchange(group, *transfers)
            wait_until((tmp_path / "linking").exists)
            raise ValueError("rank 1 is not coming")

        Group.exchange = exchange

    job.each(strand_rank_0_at_its_first_receive)
    assert all("rank 1 is not coming" in str(error) for error in job.errors(update, "a", ranks=[0]))
    job.each(await_aborts)
    assert list(map(rings, job.ranks)) == [0, 0]
    assert job.update("a", ranks=[0]) == [everything, None]
