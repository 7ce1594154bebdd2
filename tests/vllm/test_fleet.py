"""Two real servers that start on dummy weights: held requests, a roll under load, a kill, a sample's versions."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from checkpoint_engine import VllmEngine
from tests.support.actors import Actors, wait_until
from tests.support.engines import A, B
from tests.vllm import models
from tests.vllm.scene import MIDWAY, Ranks
from tests.vllm.servers import DUMMY, PROMPT, WITH_EXTENSION

HELD = ("--middleware", "checkpoint_engine.HoldUntilUpdated", *DUMMY, *WITH_EXTENSION)
FLAGS = ("--dtype", "float32", "--enable-scale-out", *HELD)


def alike(answer, other):
    """Requests that share a batch round differently."""
    return all(step == pytest.approx(expected, abs=1e-3) for step, expected in zip(answer, other, strict=True))


def test_the_life_of_a_fleet(serve, tmp_path):
    first, second = servers = serve(models.dense(tmp_path), FLAGS, FLAGS)
    engines = [VllmEngine(server.url) for server in servers]
    with closing(Actors()) as actors, ThreadPoolExecutor(4) as pool:
        ranks = Ranks(actors, tmp_path)
        early = [pool.submit(server.answer) for server in servers]
        with pytest.raises(httpx.ReadTimeout):
            first.http.post("/v1/completions", json=first.request(), timeout=2)
        ranks.error(A, engines, lambda tensors: {**tensors, "v_head.weight": tensors["model.norm.weight"]})
        ranks.publish(A, engines, version="a")
        a = first.answer()
        assert all(alike(answer.result(), a) for answer in early)

        stop, answers, paused = threading.Event(), [], []

        def load(server):
            while not stop.is_set():
                answers.append(server.answer())

        def watch():
            """An engine that was paused before and after the other was seen paused, was so all the while."""
            while not stop.is_set():
                paused.append([server.get("/weight_info") for server in (first, second, first)])

        clients = [pool.submit(load, first), pool.submit(load, second), pool.submit(watch)]
        try:
            ranks.publish(B, engines, rolling=1, version="b")
            b = first.answer()
            assert "is unchanged, and serves" in str(ranks.error(A, engines, rolling=1, fails_at=MIDWAY))
        finally:
            stop.set()
        for client in clients:
            client.result()
        assert [alike(answer, b) for answer in (a, first.answer(), second.answer())] == [False, True, True]
        assert all(alike(answer, a) or alike(answer, b) for answer in answers)
        assert ["incomplete"] * 3 not in paused

        os.killpg(second.pid, signal.SIGKILL)
        assert ranks.publish(A, engines, skip_after=1, version="a").skipped == (repr(engines[1]),)
        assert (alike(first.answer(), a), first.get("/weight_info")) == (True, "a")

        tokens = 2500
        sample = pool.submit(versions_of_a_sample, first, tokens)
        wait_until(lambda: sample.done() or re.search(r"num_requests_running\{.*\} 1", first.http.get("/metrics").text))
        assert not sample.done(), sample.result()
        ranks.publish(B, VllmEngine(first.url, pause="keep"), version="b")
        old, new = sample.result()
        assert (old["version"], old["start"], old["end"]) == ("a", 0, new["start"])
        assert (new["version"], new["end"]) == ("b", tokens)


def versions_of_a_sample(server, tokens):
    answer = server.post(
        "/inference/v1/generate", token_ids=PROMPT, sampling_params={"max_tokens": tokens, "ignore_eos": True}
    )
    return answer["choices"][0]["weight_versions"]
