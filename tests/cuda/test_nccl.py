"""How NCCL is called: what is posted, and that an abort or an error ends every kind of wait."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.groups import serve_store
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.layout.transfers import Exchange, Transfer
from tests import cuda_stub
from tests.gpu.rig import await_aborts
from tests.support.actors import WAIT_S, wait_until
from tests.support.tensors import fingerprints, model

TIMEOUT = timedelta(seconds=60)


def connect(state, index, rank, port):
    torch.cuda.set_device(index)
    state.backend, state.data = CudaDevice(index).new_backend(), torch.zeros(3, 100, dtype=torch.uint8, device="cuda")
    state.backend.connect(dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT), rank, 2, "127.0.0.1", TIMEOUT)
    state.backend.broadcast([(state.data[0], 0)])  # It links up at its first use.
    cuda_stub.take_counts()


def connected(rig, gpus):
    store, ranks = serve_store("127.0.0.1"), [rig.process(), rig.process()]
    replies = [actor.submit(connect, gpus[rank], rank, store.port) for rank, actor in enumerate(ranks)]
    return ranks, [reply.outcome()[1] for reply in replies]


@pytest.fixture
def pair(rig):
    ranks, errors = connected(rig, [1, 0])
    assert errors == [None, None]
    yield ranks
    for rank in ranks:
        rank.run(lambda state: state.backend.abort())


def test_a_steps_broadcasts_are_one_launch(pair):
    def run(state, rank):
        state.data.fill_(rank + 1)
        state.backend.broadcast(list(zip(state.data, [0, 1, 0], strict=True)))
        counts = cuda_stub.take_counts()
        return state.data.cpu()[:, 0].tolist(), counts["nccl_calls"], counts["nccl_launches"]

    replies = [actor.submit(run, rank) for rank, actor in enumerate(pair)]
    assert [reply.result() for reply in replies] == [([1, 2, 1], 3, 1)] * 2


@pytest.mark.parametrize("stuck_in", ["nccl_links", "nccl_launches"])
@pytest.mark.parametrize("ending", ["abort", "error"])
def test_a_wait_for_an_absent_peer_raises(pair, stuck_in, ending):
    def run(state):
        def receive():
            if stuck_in == "nccl_links":
                state.backend.exchange([], [(state.data[0], 1)])
            else:
                state.backend.broadcast([(state.data[0], 1)])

        waiting = Background("network", receive)
        wait_until(lambda: cuda_stub.take_counts()[stuck_in])
        if ending == "abort":
            Background("abort", state.backend.abort)
        else:
            cuda_stub.fail_network()
        error = waiting.future.exception(WAIT_S)
        await_aborts(state)
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError):
            receive()
        return error, cuda_stub.communicators()

    error, communicators = pair[0].run(run)
    assert isinstance(error, dist.DistBackendError)
    assert ("aborted" if ending == "abort" else "error 6") in str(error)
    assert communicators == 0


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_an_abort_ends_the_making_of_a_communicator(rig, when):
    def run(state):
        backend = CudaDevice(1).new_backend()
        if when == "before":
            backend.abort()
        connecting = Background("network", lambda: backend.connect(dist.HashStore(), 0, 2, "127.0.0.1", TIMEOUT))
        if when == "meanwhile":
            wait_until(cuda_stub.communicators)
            backend.abort()
        return str(connecting.future.exception(WAIT_S)), cuda_stub.communicators()

    assert rig.process().run(run) == ("NCCL: the communicator has been aborted", 0)


def test_two_ranks_on_one_gpu_get_nccls_error(rig):
    _, errors = connected(rig, [1, 1])
    assert [str(error) for error in errors] == ["NCCL: error 5 of the NCCL stub"] * 2


def test_link_makes_each_link_once_and_exchange_then_makes_none(rig):
    device, job = rig.device, rig.job(3)

    def run(state):
        cluster, after, before = state.ps._runtime.cluster, (state.rank + 1) % 3, (state.rank - 1) % 3
        groups, data = cluster.groups, torch.full((2, 1 << 20), state.rank, dtype=torch.uint8, device=device)
        with cluster.call("test", None) as call:
            (group,), made = groups.get(call, groups.everyone), []
            cuda_stub.take_counts()
            for _ in range(2):
                groups.link(call, group, Exchange([Transfer(after, 0, 0)], [Transfer(before, 0, 0)]))
                made.append(cuda_stub.take_counts())
            groups.run(call, lambda stream: group.exchange([(data[0], after)], [(data[1], before)]))
            made.append(cuda_stub.take_counts())
            call.barrier()
        return [(counts["nccl_links"], counts["nccl_launches"]) for counts in made], data[1].cpu().unique().tolist()

    assert job.each(run) == [([(2, 1), (0, 0), (0, 1)], [before]) for before in (2, 0, 1)]


def test_a_gather_uses_no_nccl_on_any_thread(rig):
    job = rig.job(2)

    def gather(state):
        state.ps.register_checkpoint("a", named_tensors=model(state.rank, prefix=f"r{state.rank}."))
        if state.rank:
            Background("save", lambda: state.ps.gather_metas("a")).future.result(WAIT_S)
        else:
            state.ps.gather_metas("a")
        return cuda_stub.communicators(), cuda_stub.take_counts()["nccl_calls"]

    assert job.each(gather) == [(0, 0)] * 2
    assert job.update("a") == [fingerprints({**model(0, prefix="r0."), **model(1, prefix="r1.")})] * 2
