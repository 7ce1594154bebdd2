"""Ranks that meet at the master's address, or cannot."""

import json
import os
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.base import wire
from checkpoint_engine.cluster import announcement, rendezvous
from checkpoint_engine.cluster.identity import identify
from tests.faults.support import EXPECTED, all_are
from tests.support.actors import wait_until
from tests.support.hosts import InTurn, two_hosts
from tests.support.jobs import delivered, free_port
from tests.support.tensors import part


def meet(actors, *options_of_ranks):
    port = free_port()

    def create(state, options):
        wire.PROTOCOL = options.pop("protocol", wire.PROTOCOL)
        ParameterServer(**{"world_size": 2, "master_port": port, "device": "cpu", "timeout": 60, **options}).close()

    replies = [actors.start().submit(create, options) for options in options_of_ranks]
    return [reply.outcome()[1] for reply in replies]


@pytest.mark.parametrize(
    ("odd", "phrase"), [({"protocol": 99}, "rank 1 speaks protocol version 99"), ({"world_size": 3}, "world_size is 3")]
)
def test_ranks_that_do_not_match_cannot_meet(actors, odd, phrase):
    all_are(meet(actors, {"rank": 0}, {"rank": 1, **odd}), errors.DisagreementError, phrase)


def test_a_rank_of_the_first_release_is_told_why_it_cannot_meet(actors):
    """That release reads and writes only these fields."""
    options = {"world_size": 2, "master_port": (port := free_port()), "device": "cpu", "timeout": 60}
    host = actors.start().submit(lambda _: ParameterServer(rank=0, **options))

    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), 60)

    with wait_until(connect) as connection, connection.makefile() as lines:
        connection.sendall(b'{"checkpoint_engine_protocol": 1, "rank": 1}\n')
        assert "install the same release" in json.loads(lines.readline())["error"]
    all_are([host.outcome()[1]], errors.DisagreementError, "protocol version 1")

    with socket.create_server(("127.0.0.1", port)) as listener:
        joining = actors.start().submit(lambda _: ParameterServer(rank=1, **options))
        with listener.accept()[0] as connection:
            connection.sendall(b'{"roster": null, "error_type": "DisagreementError", "error": "another release"}\n')
            all_are([joining.outcome()[1]], errors.DisagreementError, "another release")


def test_an_ipv6_master_may_have_brackets(job):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    pair = job(2, env={"MASTER_ADDR": "[::1]", "PS_SERVE_ADDRESS": "[::1]"})
    pair.register("a", part)
    assert pair.update("a") == EXPECTED
    with ParameterServer(device="cpu") as joiner:
        joiner.fetch("a", pair.ranks[0].run(lambda state: state.ps.get_metas()))
        assert delivered(joiner, "a") == EXPECTED[0]


@pytest.mark.parametrize(
    "address",
    [
        "node0:29500",
        "[::1]:29500",
        "tcp://node0",
        "a b",
        "a,b",
        "a..b",
        "[::1",
        "[]",
        "300.1.1.1",
        "224.0.0.1",
        "fe80::1",
        "x.invalid",
    ],
)
def test_a_master_that_cannot_be_reached_is_refused_at_once(monkeypatch, address):
    monkeypatch.setenv("MASTER_ADDR", address)
    with pytest.raises(errors.UsageError, match="MASTER_ADDR="):
        identify(1, 2, None, 29500)


@pytest.mark.parametrize("address", ["node-0.job_a.svc.", "10.0.0.1", "0.0.0.0", "::1", "fe80::1%eth0", "nœud"])
def test_other_masters_are_taken_as_they_are(address):
    assert identify(1, 2, address, 29500).master == (address, 29500)


def test_a_rank_that_never_starts_is_named(actors):
    all_are(meet(actors, {"rank": 0, "world_size": 3, "timeout": 0.2}), errors.PeerTimeoutError, "ranks 1, 2 did not")
    all_are(meet(actors, {"rank": 1, "timeout": 0.2}), errors.PeerTimeoutError, "rank 0 did not appear")


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(errors.ResourceError, match="master_port="):
        ParameterServer(rank=0, world_size=2, master_port=taken.getsockname()[1], device="cpu")


def start_rank(actors, env=None):
    """A process that has no launcher's variables but those in `env`, and soon tries the fallback port."""
    unset = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"], "")
    actor = actors.start({**unset, "GLOO_SOCKET_IFNAME": "lo", **(env or {})})
    actor.run(lambda _: setattr(rendezvous, "_FALLBACK_DELAY_S", 0.05))
    return actor


def start_group(actors, size, env=None, init_method=None):
    """Processes that share a default process group."""
    ranks = [start_rank(actors, env) for _ in range(size)]
    init_group(ranks, init_method or f"tcp://127.0.0.1:{free_port()}")
    return ranks


def init_group(ranks, init_method):
    def init(_, rank):
        dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=len(ranks))
        dist.barrier()

    for reply in [actor.submit(init, rank) for rank, actor in enumerate(ranks)]:
        reply.result()


def init_fake_group(state, rank, make_store):
    """A default group of two that needs no peer, and does not use its store."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", store=make_store(), rank=rank, world_size=2)


def create_server(state, timeout=20, **options):
    """Returns the process ids of the server's ranks."""
    with ParameterServer(device="cpu", timeout=timeout, **options) as ps:
        return [member.process.pid for member in ps._runtime.cluster.members]


def assert_ranks_meet(ranks):
    replies = [actor.submit(create_server, rank=rank, world_size=len(ranks)) for rank, actor in enumerate(ranks)]
    assert [reply.result() for reply in replies] == [[actor.pid for actor in ranks]] * len(ranks)


def read_announcement(state):
    return announcement.AnnouncementReader(identify(None, None, None, None).master).poll()


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_ranks_of_a_default_group_meet_again_and_again_with_no_variables(actors, tmp_path, scheme):
    ranks = start_group(actors, 3, init_method=f"file://{tmp_path}/store" if scheme == "file" else None)
    replies = [actor.submit(lambda state: [create_server(state) for _ in range(3)]) for actor in ranks]
    assert [reply.result() for reply in replies] == [[[actor.pid for actor in ranks]] * 3] * 3
    assert ranks[1].run(read_announcement) is None
    assert_ranks_meet(ranks[::-1])


@pytest.mark.parametrize("response", [None, b"", b"SSH-2.0\r\n"], ids=["silent", "hangs up", "other protocol"])
def test_ranks_of_a_default_group_meet_while_another_program_has_the_next_port(actors, response):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port := free_port(2))}
    with socket.create_server(("127.0.0.1", port + 1)) as occupant:
        occupant.settimeout(30)
        ranks = start_group(actors, 2, env, "env://")
        early = ranks[1].submit(create_server)
        with occupant.accept()[0] as connection:  # Rank 0 is so late that rank 1 has tried the fallback port.
            if response is not None:
                connection.sendall(response)
                connection.shutdown(socket.SHUT_WR)
            assert ranks[0].run(create_server) == early.result() == [actor.pid for actor in ranks]
        error = ranks[0].submit(create_server, timeout=0.3).outcome()[1]
        all_are([error], errors.PeerTimeoutError, f"cannot listen at port {port + 1}")


def test_ranks_of_a_default_group_meet_after_meetings_that_failed(actors):
    ranks = start_group(actors, 3)
    for actor, phrase in zip(ranks, ["ranks 1, 2 did not", "rank 0 did not appear in the default"], strict=False):
        all_are([actor.submit(create_server, timeout=0.2).outcome()[1]], errors.PeerTimeoutError, phrase)
    replies = [actor.submit(create_server, rank=min(rank, 1)) for rank, actor in enumerate(ranks)]
    all_are([reply.outcome()[1] for reply in replies], errors.DisagreementError, "two processes say")
    assert_ranks_meet(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("successor", ["nothing", "a silent program", "another job"])
def test_the_announcement_of_a_killed_rank_misleads_nobody(actors, successor):
    """The store is outside the ranks and outlives them, as that of torchrun's agent does."""
    store = dist.TCPStore("127.0.0.1", port := free_port(), is_master=True)

    def start_with_store(rank):
        (actor := start_rank(actors)).run(init_fake_group, rank, lambda: dist.TCPStore("127.0.0.1", port))
        return actor

    killed, joiner = start_with_store(0), start_with_store(1)
    doomed = killed.submit(create_server)
    stale = wait_until(lambda: joiner.run(read_announcement))
    os.kill(killed.pid, signal.SIGKILL)
    doomed.outcome()
    wait_until(lambda: not listening_at(stale.port))

    with ExitStack() as stack:
        if successor == "a silent program":
            stack.enter_context(socket.create_server(("127.0.0.1", stale.port)))
        elif successor == "another job":
            other_job = start_rank(actors).submit(create_server, rank=0, world_size=2, master_port=stale.port)
            wait_until(lambda: listening_at(stale.port))
        error = joiner.submit(create_server, timeout=0.3).outcome()[1]
        all_are([error], errors.PeerTimeoutError, f"rank 0 did not appear at 127.0.0.1:{stale.port}")
        joining, restarted = joiner.submit(create_server), start_with_store(0)
        assert restarted.run(create_server) == joining.result() == [restarted.pid, joiner.pid]
        if successor == "another job":
            assert start_rank(actors).run(create_server, rank=1, world_size=2, master_port=stale.port)
            assert joiner.pid not in other_job.result()
    del store


def listening_at(port):
    """The addresses at which TCP sockets listen on `port`, in the hexadecimal of /proc."""
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


@pytest.mark.parametrize("given", [False, True])
def test_a_group_on_loopback_meets_on_loopback_only(actors, tmp_path, given):
    """Loopback is named by MASTER_ADDR, or by the address of the store."""
    env = {"MASTER_PORT": str(port := free_port(2)), "MASTER_ADDR": "127.0.0.1" if given else ""}
    ranks = start_group(actors, 2, env, f"file://{tmp_path}/store" if given else None)
    host = ranks[0].submit(create_server)
    announced = wait_until(lambda: ranks[1].run(read_announcement))
    assert listening_at(announced.port) == wait_until(lambda: listening_at(port + 1)) == ["0100007F"]
    assert ranks[1].run(create_server) == host.result()
    assert listening_at(announced.port) == listening_at(port + 1) == []


@pytest.mark.parametrize("layout", ["rank 0 has a group", "rank 1 has a group", "two groups", "a smaller group"])
def test_ranks_that_share_no_default_group_meet_at_the_next_port(actors, layout):
    env = {"MASTER_PORT": str(free_port(2))}
    group = start_group(actors, 2, env)
    outsider = start_group(actors, 2, env)[1] if layout == "two groups" else start_rank(actors, env)
    special = {"rank 1 has a group": [outsider, group[1]], "a smaller group": [*group, outsider]}
    assert_ranks_meet(special.get(layout, [group[0], outsider]))


def test_ranks_whose_store_does_not_work_meet_at_the_next_port(actors):
    env = {"MASTER_PORT": str(free_port(2))}
    ranks = [start_rank(actors, env) for _ in range(2)]
    for rank, actor in enumerate(ranks):
        actor.run(init_fake_group, rank, dist.Store)
    assert_ranks_meet(ranks)


def test_ranks_that_come_by_both_ports_meet(actors):
    env = {"MASTER_PORT": str(free_port(2))}
    assert_ranks_meet([*start_group(actors, 3, env)[:2], start_rank(actors, env)])


@pytest.mark.parametrize(
    ("how", "kind", "phrase"),
    [
        (signal.SIGKILL, errors.PeerDiedError, "the store of the default process group failed"),
        (signal.SIGSTOP, errors.PeerTimeoutError, "rank 0 did not appear"),
    ],
)
def test_a_store_that_is_dead_or_frozen_ends_the_meeting(actors, how, kind, phrase):
    ranks = start_group(actors, 2)
    os.kill(ranks[0].pid, how)
    all_are([ranks[1].submit(create_server, timeout=20 if how == signal.SIGKILL else 0.3).outcome()[1]], kind, phrase)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["on the store's host", "on another host"])
def test_rank_0_is_found_across_hosts_with_no_variables(actors, order):
    near, far = two_hosts(actors)
    env = {"GLOO_SOCKET_IFNAME": "wire"}
    ranks = start_group(InTurn(near, far), 3, env, f"tcp://{near.address}:{free_port()}")
    assert_ranks_meet([ranks[index] for index in order])
