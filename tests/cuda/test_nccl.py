"""How NCCL is called: what is posted, and that an abort or an error ends every kind of wait."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from checkpoint_engine import ParameterServer
from checkpoint_engine.base.threads import Background
from checkpoint_engine.cluster.groups import Group, serve_store
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.devices.nccl import channels_for
from checkpoint_engine.layout.transfers import Exchange, Transfer
from tests import cuda_stub
from tests.support.actors import WAIT_S, wait_until
from tests.support.gpu_rig import await_aborts
from tests.support.jobs import bucket_setting, free_port, load
from tests.support.tensors import fingerprints, model

TIMEOUT = timedelta(seconds=60)
LARGE_BUCKETS = bucket_setting(100_000)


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


def everything(size):
    return {name: tensor for rank in range(size) for name, tensor in model(rank, prefix=f"r{rank}.").items()}


@pytest.mark.parametrize("in_background", [(), (1,), (0, 1)], ids=str)
def test_tables_go_over_nccl_unless_a_rank_gathers_on_another_thread(rig, in_background):
    job = rig.job(2)

    def gather(state):
        state.ps.register_checkpoint("a", named_tensors=model(state.rank, prefix=f"r{state.rank}."))
        if state.rank in in_background:
            Background("save", lambda: state.ps.gather_metas("a")).future.result(WAIT_S)
        else:
            state.ps.gather_metas("a")
        return cuda_stub.communicators(), cuda_stub.take_counts()["nccl_calls"]

    assert job.each(gather) == [(0, 0) if in_background else (1, 2)] * 2
    assert job.update("a") == [fingerprints(everything(2))] * 2


def test_ranks_that_share_a_gpu_can_still_gather(rig):
    job = rig.job(2)

    def gather(state, port):
        state.ps.close()
        del os.environ["NCCL_HOSTID"]
        state.ps = ParameterServer(rank=state.rank, world_size=2, master_port=port, device="cuda:1")
        state.ps.register_checkpoint("a", named_tensors=model(state.rank, prefix=f"r{state.rank}."))
        state.ps.gather_metas("a")
        return len(state.ps._runtime.registry.find("a").manifest.layout.catalogue), cuda_stub.communicators()

    assert job.each(gather, free_port()) == [(24, 0)] * 2


def test_a_publish_uses_no_gloo_and_a_publish_async_no_nccl(rig):
    def publish(state, verb):
        def req_func(paths):
            got.update(state.worker.run(lambda _, address: load(address), paths[state.rank][1]))

        got, source = {}, model(state.rank, prefix=f"r{state.rank}.")
        outcome = getattr(state.ps, verb)("a", source, req_func, verify=True, keep=1)
        if verb == "publish_async":
            outcome.result(WAIT_S)
        assert got == fingerprints(everything(2))
        return [backend for backend, _ in state.ps._runtime.cluster.groups._standing.held], cuda_stub.communicators()

    assert rig.job(2).each(publish, "publish") == [(["nccl"], 1)] * 2
    assert rig.job(2).each(publish, "publish_async") == [(["gloo"], 0)] * 2


def test_transfers_with_one_peer_go_in_successive_groups_with_one_wait(pair):
    def run(state, rank):
        state.data.copy_(torch.arange(3, dtype=torch.uint8)[:, None] + 10 * rank)
        cuda_stub.take_counts()
        parts = [(row, 1 - rank) for row in state.data]
        state.backend.exchange(*((parts[:2], parts[2:]) if rank else (parts[2:], parts[:2])))
        counts = cuda_stub.take_counts()
        return state.data.cpu()[:, 0].tolist(), counts["nccl_launches"], counts["stream_syncs"]

    replies = [actor.submit(run, rank) for rank, actor in enumerate(pair)]
    assert [reply.result() for reply in replies] == [([10, 11, 2], 2, 1), ([10, 11, 2], 2, 1)]


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 6, 8, 16, 64])
def test_a_gpus_links_take_under_a_gigabyte_on_any_host(gpus):
    standing, subsets = gpus * channels_for(gpus, False), 3 * channels_for(gpus, True)
    assert (standing + subsets) * (12 << 20) < 1e9
    assert channels_for(8, False) == 8


def test_each_host_has_a_communicator_for_its_own_traffic(rig):
    device, job = rig.device, rig.job(4, LARGE_BUCKETS)
    halves = [(slice(None), slice(0, 16)), (slice(None), slice(16, 33))]
    wants = [dict.fromkeys(everything(4), halves[rank == 1]) for rank in range(4)]

    def on_two_hosts(state):
        cluster, state.peers = state.ps._runtime.cluster, set()
        cluster.members[:] = [member.model_copy(update={"host": str(member.rank // 2)}) for member in cluster.members]
        cluster.groups.__init__(gpu := CudaDevice(torch.device(device).index), cluster.members, state.rank, True)
        state.ps._runtime.resources.transports.__init__(cluster, gpu, None, state.ps._runtime.replicator)
        exchange = Group.exchange

        def noting(group, sends, receives):
            state.peers |= {(len(group._position), peer) for _, peer in (*sends, *receives)}
            exchange(group, sends, receives)

        Group.exchange = noting

    job.each(on_two_hosts)
    job.register("a", lambda rank: model(rank, prefix=f"r{rank}."))
    expected = [fingerprints({name: t[want[name]] for name, t in everything(4).items()}) for want in wants]
    assert job.update("a", wants) == expected
    for rank, (peers, counts) in enumerate(job.each(lambda state: (state.peers, cuda_stub.take_counts()))):
        assert {peer for size, peer in peers if size == 2} == {rank ^ 1}
        assert {peer // 2 for size, peer in peers if size == 4} == {1 - rank // 2}
        assert counts["nccl_buffer_bytes"] > 0
    assert job.update("a", wants, ranks=[2, 3]) == [None, None, *expected[2:]]


@pytest.mark.parametrize("in_process", [True, False])
def test_no_transfer_overlaps_the_load_of_a_worker_in_the_ranks_process(rig, in_process):
    job = rig.job(2, {"CUDA_STUB_LAG_US": "2000"})

    def run(state):
        def req_func(paths):
            address = paths[state.rank][1]
            got.update(load(address) if in_process else state.worker.run(lambda _: load(address)))

        got = {}
        spans = state.ps.publish("a", model(state.rank, prefix=f"r{state.rank}."), req_func).spans[state.rank]
        assert got == fingerprints(everything(2))
        loads, transfers = ([span for span in spans if span.stage == stage] for stage in ("load", "network"))
        return len(loads), any(later.start < earlier.end for earlier, later in zip(loads, transfers[1:], strict=False))

    outcomes = job.each(run)
    assert all(buckets > 8 for buckets, _ in outcomes)
    assert any(overlapped for _, overlapped in outcomes) != in_process
