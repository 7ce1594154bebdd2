"""`checkpoint-engine doctor --endpoint`, against stand-ins."""

import re
import socket
from contextlib import ExitStack, closing

import pytest

from checkpoint_engine.cli import main
from checkpoint_engine.engines.contract import BUILD
from checkpoint_engine.update.worker import connection
from tests.support.actors import wait_until
from tests.support.doctor import doctor
from tests.support.jobs import free_port
from tests.support.stand_ins import Sglang, Vllm, client_of, operation_in
from tests.support.tensors import fingerprints, model

A, B = model(1), model(2)
READING = {"health", "version", "server_info", "weight_info", "is_sleeping", "collective_rpc", "describe", "ask"}


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda kind, *args, **options: stack.enter_context(closing(kind(*args, **options)))


def records_of(server):
    return [(receiver.record.holding, receiver.record.state, receiver.record.writer) for receiver in server.receivers]


def not_ok(findings):
    return {name: f["status"] for name, f in findings.items() if f["status"] not in ("ok", "skipped")}


@pytest.mark.parametrize(
    ("kind", "workers", "release", "transport"),
    [(Vllm, 1, "vLLM 0.32.0", "mapped"), (Sglang, 2, "SGLang 1.0.1", "zmq")],
)
def test_a_sound_engine_passes_and_is_unchanged(ps, start, kind, workers, release, transport):
    server = start(kind, workers)
    used = ps.publish("a", A, client_of(server), version="7").workers[0].transport
    wait_until(lambda: not any(receiver.record.writer for receiver in server.receivers), "the sessions to end")
    before, calls = records_of(server), len(server.calls)
    status, findings = doctor(server.url + "/v1")
    assert (status, {finding["status"] for finding in findings.values()}) == (0, {"ok"})
    details = {name: finding["detail"] for name, finding in findings.items()}
    assert (details["release"], details["plug-in"]) == (release, f"checkpoint-engine {BUILD}, as here")
    assert details["state"].endswith("serving weight version '7'")
    assert (used, details["publish"].startswith(f"{transport} for {workers} worker")) == (transport, True)
    assert details["publish_async"].startswith(f"zmq for {workers} worker")
    assert (records_of(server), set(server.routes[calls:]) - READING) == (before, set())
    ps.publish("b", B, client_of(server), only=["w0"])  # This is refused unless the engine is as it was left.
    assert server.weights[0] == fingerprints({**A, "w0": B["w0"]})


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_an_update_that_is_under_way_goes_on(ps, start, kind):
    server, seen = start(kind), []

    def examine(*_):
        before = records_of(server)
        status, findings = doctor(server.url)
        seen.append((status, not_ok(findings), records_of(server) == before))

    server.before["pause"] = examine
    server.on_bucket = lambda *_: len(seen) < 2 and examine()
    ps.publish("a", A, client_of(server))
    assert seen == [(0, {}, True), (0, {"state": "warning"}, True)]
    assert server.served == [[fingerprints(A)]]


def answering(route, status):
    return lambda server: server.before.update({route: lambda body: (status, None)})


FAULTS = {
    "still loading": (Vllm, answering("health", 503), "reachable", "--wait"),
    "too old": (Vllm, lambda server: server.described.update(release="0.22.1"), "release", "upgrade vLLM"),
    "no routes": (Vllm, answering("server_info", 404), "control routes", "VLLM_SERVER_DEV_MODE=1"),
    "no plug-in in vLLM": (Vllm, lambda server: setattr(server, "extension", ""), "plug-in", "install this package"),
    "no plug-in in SGLang": (Sglang, answering("describe", 404), "plug-in", "install the package beside SGLang"),
    "no key": (Sglang, answering("describe", 401), "control routes", "SGLANG_ADMIN_API_KEY"),
    "a stale cache": (Vllm, lambda s: s.described.update(stale_connectors=["Lm"]), "state", "without that connector"),
}


@pytest.mark.parametrize(("kind", "spoil", "check", "remedy"), FAULTS.values(), ids=FAULTS)
def test_a_failed_check_gives_its_remedy(start, kind, spoil, check, remedy):
    spoil(server := start(kind))
    status, findings = doctor(server.url)
    assert (status, not_ok(findings), findings["publish"]["status"]) == (1, {check: "failed"}, "skipped")
    assert remedy in findings[check]["fix"]


def test_it_waits_for_an_engine_that_is_starting(start):
    server, refusals = start(Vllm), [(503, None)]
    server.before["health"] = lambda body: refusals.pop() if refusals else None
    assert (doctor(server.url, "--wait")[0], refusals) == (0, [])


def test_waiting_ends_with_the_timeout():
    status, findings = doctor(f"http://127.0.0.1:{free_port()}", "--wait", "--timeout", "0.1")
    assert (status, not_ok(findings)) == (1, {"reachable": "failed"})


def test_the_table_says_that_nothing_listens(capsys):
    assert main(["doctor", "--endpoint", f"http://127.0.0.1:{free_port()}"]) == 1
    assert re.match(
        r"failed  reachable      GET .*\n +Fix: start the engine.*\nskipped release", capsys.readouterr().out
    )


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_an_engine_that_waits_for_its_first_weights_is_in_order(start, kind):
    server = start(kind)
    server.paused, server.described["is_empty"] = True, True
    status, findings = doctor(server.url)
    assert (status, not_ok(findings)) == (0, {})
    assert findings["state"]["detail"].endswith("holding requests until the first update")


def test_what_may_be_meant_is_only_a_warning(start):
    server = start(Vllm)
    server.described.update(release="8.8.0", build="0.1 (protocol 4)", lockstep={"address": "a:1", "workers": 2})
    server.paused, server.asleep = True, {"weights"}
    status, findings = doctor(server.url)
    assert (status, not_ok(findings)) == (0, dict.fromkeys(["release", "plug-in", "state"], "warning"))
    assert (server.paused, server.asleep, findings["publish"]["status"]) == (True, {"weights"}, "ok")


@pytest.mark.parametrize(("workers", "is_silent", "verdict"), [(2, False, "failed"), (1, True, "warning")])
def test_workers_that_cannot_reach_this_host(start, monkeypatch, workers, is_silent, verdict):
    """One worker alone is paired with the rank in `publish`, which then needs no TCP."""
    monkeypatch.setattr(connection, "_VISIT_S", 0.3)
    server = start(Vllm, workers)
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        if is_silent:
            dead_end.listen()

        def divert(body):
            if operation_in(body) == "visit":
                handles, endpoint = body["args"][0], f"tcp://127.0.0.1:{dead_end.getsockname()[1]}"
                handles |= {device: re.sub(r"^tcp://[^?]+", endpoint, text) for device, text in handles.items()}

        server.before["collective_rpc"] = divert
        status, findings = doctor(server.url)
    assert (status, not_ok(findings)) == (verdict == "failed", {"way back": verdict})
    assert ("did not answer" if is_silent else "cannot be reached") in findings["way back"]["detail"]
    assert "PS_SERVE_ADDRESS" in findings["way back"]["fix"]
