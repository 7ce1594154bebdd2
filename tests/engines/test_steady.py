"""What a steady `publish` costs besides its bytes: rounds of agreement, requests and connections."""

from unittest.mock import patch

import pytest

from checkpoint_engine.base import http
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.devices import host
from tests.engines.support import publish, whole
from tests.support.actors import wait_until
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

ROUNDS = {"paired": (8, 4), "remote": (11, 4), "sglang": (8, 4)}  # In all, and within the pause.


def keep_connections(state):
    """A slow machine must not let a connection expire between two requests."""
    http._KEEP_ALIVE_S = 600
    http._client.cache_clear()


def note_rounds(state, url):
    """From now on, `state.rounds` says for each round whether the engine was paused as it began."""
    state.rounds, offer = [], Call._offer

    def noted(call, *args, **options):
        state.rounds.append(http.send("GET", url + "/is_paused", None, 60, None)["is_paused"])
        offer(call, *args, **options)

    Call._offer = noted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROUNDS)
def test_a_steady_publish_takes_few_rounds_and_requests_and_no_new_connection(job, vllm, sglang, route, kind):
    ranks = job(2, route, workers=[None] * 2)
    server = sglang(2) if kind == "sglang" else vllm(2 + (kind == "remote"))
    server.before["is_paused"] = lambda body: (200, {"is_paused": server.paused})
    engines = [client_of(server)] * 2
    ranks.each(keep_connections)
    for seed, keep in enumerate([2, 0]):
        ranks.each(publish, 10 + seed, engines, keep=keep)
        requests, connections = len(server.calls), len(server.connections)
        ranks.each(publish, seed, engines, keep=keep)
        assert len(server.calls) - requests <= 7
        assert len(server.connections) == connections
        assert server.served[-1][0] == whole(seed, 2)
    ranks.ranks[0].run(note_rounds, server.url)  # It is the one that pauses and resumes the engine.
    ranks.each(publish, 2, engines)
    rounds = ranks.ranks[0].run(lambda state: state.rounds)
    assert (len(rounds), sum(rounds)) == ROUNDS[kind]


def test_an_engines_own_reload_leaves_its_workers_mappings(ps, vllm):
    engine = client_of(server := vllm())
    ps.publish("a", model(1), engine)
    wait_until(lambda: server.receivers[0].record.writer is None)
    server.receivers[0].forget_weights(from_own_files=True)
    with patch.object(host, "Mapping", wraps=host.Mapping) as mapping:
        ps.update("a", engine)
    assert (mapping.call_count, server.served[-1]) == (0, [fingerprints(model(1))])
