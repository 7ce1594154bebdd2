"""Rolling updates, engines that are down, and versions of the caller's choice."""

import threading
from datetime import timedelta

import pytest

from checkpoint_engine import VllmEngine, errors
from tests.engines.support import publish, whole
from tests.support.tensors import model


def engines_of(*servers):
    return [[VllmEngine(server.url) for server in servers]] * 4


@pytest.mark.slow
def test_a_roll_pauses_so_many_at_a_time_and_idle_engines_first(four, vllm):
    servers, seen = [vllm() for _ in range(3)], []
    for server in servers:
        server.on_bucket = lambda *_: seen.append([other.paused for other in servers])
    servers[2].paused = True
    report = four.each(publish, 1, engines_of(*servers), rolling=2, version="7", keep=0)[0]
    assert (seen[0], seen[-1]) == ([True, False, True], [False, True, False])
    assert [(server.served, server.version) for server in servers] == [([[whole(1)]], "7")] * 3
    assert (report.version, len(report.workers), report.delivered_bytes) == ("7", 3, 3 * report.total_bytes)


def test_a_failure_halts_the_roll_with_each_engine_on_one_version(four, vllm):
    done, failing, later = servers = [vllm() for _ in range(3)]
    engines = engines_of(*servers)
    four.each(publish, 2, engines, version=2)
    failing.fail_once_on("2.1")
    (text,) = set(map(str, four.errors(publish, 3, engines, rolling=1, version=3)))
    states = ["holds 'v3', and serves", "was restored to 'v2', and serves", "is unchanged, and serves"]
    assert all(f"{engine!r} {state}." in text for engine, state in zip(engines[0], states, strict=True))
    assert [(s.weights, s.version, s.paused) for s in servers] == [([whole(n)], str(n), False) for n in (3, 2, 2)]
    assert later.routes.count("pause") == 1
    assert "has missed an update" in str(four.errors(publish, 4, engines, only=["0.0"])[0])
    four.each(publish, 3, engines, rolling=1)
    four.each(publish, 4, engines, only=["0.0"])
    assert done.weights == failing.weights == later.weights == [{**whole(3), "0.0": whole(4)["0.0"]}]


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_engine_that_is_down_is_left_out_and_taken_back(four, vllm, frozen):
    down, up, thaw = vllm(2), vllm(2), threading.Event()
    engines, seed = engines_of(down, up), 10 + 5 * frozen
    four.each(publish, seed, engines)
    down.before = dict.fromkeys(["health", "collective_rpc"], lambda body: (frozen and thaw.wait(60)) or (503, "dead"))
    reports = four.each(publish, seed + 1, engines, skip_after=timedelta(0))
    assert {report.skipped for report in reports} == {(repr(engines[0][0]),)}
    assert (down.weights, up.weights) == ([whole(seed)] * 2, [whole(seed + 1)] * 2)
    assert "skipped" in str(reports[0])
    down.before = {}
    thaw.set()
    assert "missed an update" in str(four.errors(publish, seed + 2, engines, only=["0.0"])[0])
    assert four.each(publish, seed + 2, engines, skip_after=60)[0].skipped == ()
    assert down.weights == up.weights == [whole(seed + 2)] * 2


def test_it_fails_if_no_engine_is_up(ps, vllm):
    (server := vllm()).close()
    with pytest.raises(errors.PeerTimeoutError, match="no engine was up within skip_after=0 s"):
        ps.publish("a", model(), VllmEngine(server.url), skip_after=0)


@pytest.mark.parametrize(
    "options",
    [
        {"version": "incomplete"},
        {"version": ""},
        {"rolling": 0},
        {"rolling": 1.5},
        {"skip_after": -1},
        {"skip_after": "9"},
    ],
)
def test_bad_values_and_a_req_func_are_refused(ps, vllm, options):
    server, (option,) = vllm(), options
    ps.publish("a", model(), VllmEngine(server.url))
    for target, reason in [(VllmEngine(server.url), " must be"), (print, "= needs engines")]:
        with pytest.raises(errors.UsageError, match=option + reason):
            ps.publish("b", model(1), target, **options)
        with pytest.raises(errors.UsageError, match=option + reason):
            ps.update("a", target, **options)
    assert server.routes.count("pause") == 1


def test_ranks_must_agree_on_the_roll(four, vllm):
    engines = engines_of(vllm(), vllm())
    failures = four.errors(lambda state: publish(state, 20, engines, rolling=1 + state.rank % 2))
    assert all(isinstance(error, errors.DisagreementError) and "rolling=" in str(error) for error in failures)
