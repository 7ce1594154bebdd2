"""Ranks that meet at the master's address, or cannot."""

import json
import socket
from contextlib import suppress

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.base import wire
from checkpoint_engine.cluster.identity import identify
from tests.faults.test_calls import EXPECTED, all_are, part
from tests.support.actors import wait_until
from tests.support.jobs import delivered, free_port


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
