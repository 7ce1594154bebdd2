"""`checkpoint-engine join`, against a stand-in for vLLM."""

import argparse
import os
import signal
from contextlib import closing

import pytest

from checkpoint_engine.cli import join, main
from checkpoint_engine.errors import UsageError
from checkpoint_engine.replication.metas import NoMetasError, read_metas, write_metas
from tests.replication.steps import offer, stepped
from tests.support.actors import wait_until
from tests.support.jobs import delivered, free_port
from tests.support.stand_ins import Vllm
from tests.support.tensors import fingerprints, model


def command(state, *words):
    parser = argparse.ArgumentParser()
    join.add_arguments(parser)
    return join.run(parser.parse_args([*map(str, words), "--device", "cpu"]))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_engine_joins_from_a_file(source, tmp_path, workers):
    write_metas(tmp_path / "metas", offer(source, "a", model()))
    with closing(Vllm(workers)) as engine:
        assert command(None, tmp_path / "metas", "--endpoint", engine.url, "--ranks", workers) == 0
        assert engine.served == [[fingerprints(model())] * workers]
        assert engine.version == source.get_metas()["version"]


def test_both_commands_take_a_services_url_and_an_engines_key(source, service, monkeypatch):
    service.metas = offer(source, "a", model())
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    with closing(Vllm(token="sesame")) as engine:
        for words in (["update", "--metas-url"], ["join"]):
            assert main([*words, f"{service.url}/v1/metas", "--endpoint", engine.url, "--device=cpu"]) == 0
        assert engine.served == [[fingerprints(model())]] * 2


def test_without_follow_it_needs_metas_at_once_and_saves_none(service, tmp_path):
    with closing(Vllm()) as engine:
        with pytest.raises(NoMetasError):
            command(None, service.url, "--endpoint", engine.url)
        with pytest.raises(UsageError, match="needs --follow"):
            command(None, service.url, "--endpoint", engine.url, "--save-metas-file", tmp_path / "metas")
        assert engine.calls == []


def test_a_follower_rides_out_trouble_and_can_be_followed(source, ps, service, actors, tmp_path):
    job, relay = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port() - 1)}, tmp_path / "relay"
    ranks = [actors.start({**job, "RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(2)]
    with closing(Vllm(2)) as engine:
        words = "--follow", service.url, "--endpoint", engine.url, "--interval", 0.01, "--save-metas-file", relay
        replies = [rank.submit(command, *words) for rank in ranks]

        def holds(tensors):
            wait_until(lambda: engine.version == service.metas["version"] and not engine.paused, "the update")
            return engine.weights == [fingerprints(tensors)] * 2

        def looks_again():
            seen = service.requests
            wait_until(lambda: service.requests > seen + 1, "more looks at the metas")

        looks_again()  # There are none yet.
        service.metas = offer(source, "0", model())
        assert holds(model())
        ps.fetch("0", relay)

        stale = offer(source, "gone", model(1))
        source.unregister_checkpoint("gone")
        service.metas = stale
        looks_again()
        assert len(engine.served) == 1

        refusals = [(500, {})]
        engine.before["pause"] = lambda body: refusals.pop() if refusals else None
        service.metas = offer(source, "1", stepped(model()))
        assert holds(stepped(model()))
        assert refusals == []
        assert read_metas(relay)["version"] == service.metas["version"]
        assert ps.fetch("1", relay, base="0").whole_bytes == 0
        assert delivered(ps, "1") == fingerprints(stepped(model()))

        looks_again()
        engine.weights, engine.version = [{}, {}], "default"  # As after a restart.
        assert holds(stepped(model()))

        os.kill(ranks[1].pid, signal.SIGKILL)
        assert "rank 1" in str(replies[0].outcome()[1])
