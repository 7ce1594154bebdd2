"""One rank and one engine: the steps of an update, and what is left after each kind of failure."""

import logging
import threading

import pytest

from checkpoint_engine import (
    CheckpointEngineError,
    ParameterServer,
    VllmEngine,
    request_inference_to_update,
)
from checkpoint_engine.errors import MismatchError, PeerTimeoutError, RemoteError, UsageError, WorkerError
from tests.support.actors import causes
from tests.support.jobs import free_port
from tests.support.stand_ins import operation_in
from tests.support.tensors import fingerprints, model, noise

A, B, C = model(1), model(2), model(3)
BAD = {**{name: B[name] for name in list(B)[:6]}, "bad": noise((64, 33)), **B}


def test_the_engine_is_paused_only_around_the_delivery(ps, vllm, route):
    server = vllm()

    def source():
        assert not server.paused
        yield from A.items()

    report = ps.publish("a", source(), VllmEngine(server.url))
    assert server.routes[server.routes.index("pause") :] == [
        "pause",
        "update_weight_version",
        "collective_rpc",
        "update_weight_version",
        "resume",
    ]
    assert server.served == [[fingerprints(A)]]
    assert (server.version, server.written_while_serving) == (report.version, False)
    assert report.stages["pause"] + report.stages["resume"] < report.pause_seconds < report.seconds


@pytest.mark.parametrize("pause", ["wait", "keep", "abort"])
def test_update_takes_an_engine_too(ps, vllm, pause):
    server = vllm()
    ps.register_checkpoint("a", named_tensors=A)
    ps.gather_metas("a")
    assert ps.update("a", [VllmEngine(server.url + "/", pause=pause)]).pause_seconds > 0
    assert ("pause", {"mode": pause, "by": "plug-in"}) in server.calls
    assert server.served == [[fingerprints(A)]]


def test_the_plug_in_makes_an_extension_needless(ps, vllm):
    server = vllm()
    server.extension, server.has_plugin = "", True
    ps.publish("a", A, VllmEngine(server.url))
    assert server.served == [[fingerprints(A)]]


def test_headers_and_a_unix_socket(ps, vllm, tmp_path):
    uds = str(tmp_path / "s")
    server = vllm(uds=uds, token="sesame")
    with pytest.raises(RemoteError, match="401") as caught:  # At once, not after the wait for readiness.
        ps.publish("a", A, VllmEngine(server.url, uds=uds, headers={"Authorization": "Bearer wrong"}))
    assert "wrong" not in str(caught.value)
    ps.publish("a", A, VllmEngine(server.url, uds=uds, headers={"Authorization": "Bearer sesame"}))
    assert server.served == [[fingerprints(A)]]


def test_an_engine_that_is_not_up_is_waited_for_visibly(ps, vllm):
    port, servers = free_port(), []

    class StartWhenTold(logging.Handler):
        def emit(self, record):
            assert f"for VllmEngine('http://127.0.0.1:{port}')" in record.getMessage()
            if not servers:
                servers.append(vllm(port=port))
                answers = [(503, None)]
                servers[0].before["health"] = lambda body: answers.pop() if answers else None

    logger, handler = logging.getLogger("checkpoint_engine.fleet"), StartWhenTold(logging.WARNING)
    logger.addHandler(handler)
    try:
        ps.publish("a", A, VllmEngine(f"http://127.0.0.1:{port}"))
    finally:
        logger.removeHandler(handler)
    assert servers[0].served == [[fingerprints(A)]]


def test_the_wait_has_a_deadline(ps, vllm):
    server = vllm()
    server.before["health"] = lambda body: (503, "loading")
    with pytest.raises(PeerTimeoutError, match=r"was not up within 1 s"):
        ps.publish("a", A, VllmEngine(server.url), timeout=1)
    assert "pause" not in server.routes


def test_mistakes_are_named_before_any_pause(ps, vllm):
    server = vllm()
    with pytest.raises(UsageError, match="pause must be"):
        VllmEngine(server.url, pause="drain")
    with pytest.raises(UsageError, match="URL is like"):
        VllmEngine("localhost:8000")
    with pytest.raises(UsageError, match="expected engines"):
        ps.publish("a", A, server.url)
    with pytest.raises(UsageError, match="was given an engine"):
        ps.publish("a", A, [], keep=0)
    with pytest.raises(UsageError, match="has not been gathered"):
        ps.update("a", VllmEngine(server.url))
    with pytest.raises(MismatchError, match="no tensor 'x'"):
        ps.publish("a", A, VllmEngine(server.url), only=["x"])
    assert "pause" not in server.routes
    server = vllm()
    server.extension = ""
    with pytest.raises(RemoteError, match="--worker-extension-cls"):
        ps.publish("a", A, VllmEngine(server.url))
    server.before["server_info"] = lambda body: (404, None)
    with pytest.raises(RemoteError, match="VLLM_SERVER_DEV_MODE=1"):
        ps.publish("a", A, VllmEngine(server.url))
    assert ("pause" in server.routes, server.routes.count("collective_rpc")) == (False, 1)  # It looked for the plug-in.


def test_a_failed_update_is_rolled_back(ps, vllm, route):
    server = vllm()
    engine = VllmEngine(server.url)
    first = ps.publish("a", A, engine)
    server.fail_once_on("w5")
    with pytest.raises(WorkerError, match=r"(?s)cannot load w5.*was restored to 'a', and serves"):
        ps.publish("b", B, engine)
    assert server.served == [[fingerprints(A)]] * 2
    assert (server.version, server.paused, server.written_while_serving) == (first.version, False, False)
    ps.publish("b", B, engine)
    assert server.served[-1] == [fingerprints(B)]


def test_a_tensor_that_the_last_version_lacks_is_never_left_in_a_serving_engine(ps, vllm, route):
    server, added = vllm(), "model.layers.2.mlp.weight"
    engine = VllmEngine(server.url)
    ps.publish("a", A, engine)
    server.fail_on(added, message="Tried to allocate 2.00 GiB")
    with pytest.raises(WorkerError, match=f"stays paused .*'a'.* leaves out {added}, which a failed update has"):
        ps.publish("b", {**B, added: noise((4, 4))}, engine)
    server.fail_once_on("w0")  # Nor does a later failure, which writes nothing new, forget it.
    with pytest.raises(WorkerError, match=f"stays paused .* leaves out {added}"):
        ps.publish("c", C, engine)
    assert (server.paused, server.served) == (True, [[fingerprints(A)]])


def test_a_new_tensor_that_no_worker_got_is_no_obstacle(ps, vllm, route):
    server = vllm()
    engine = VllmEngine(server.url)
    ps.publish("a", A, engine)
    server.fail_once_on("w0")
    with pytest.raises(WorkerError, match="was restored to 'a', and serves"):
        ps.publish("b", {**B, "last": noise((64, 33))}, engine)
    assert server.served == [[fingerprints(A)]] * 2


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 2), (2, 0)])
def test_without_snapshots_a_failure_leaves_it_paused_and_says_why(ps, vllm, first, second):
    server = vllm()
    engine = VllmEngine(server.url)
    ps.publish("a", A, engine, keep=first)
    server.fail_once_on("w5")
    with pytest.raises(WorkerError, match=r"stays paused until an update succeeds: .*pass keep=2"):
        ps.publish("b", B, engine, keep=second)
    assert (server.paused, server.version) == (True, "incomplete")
    ps.publish("b", B, engine, keep=0)
    assert server.served == [[fingerprints(A)], [fingerprints(B)]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("history", "reason"),
    [
        (lambda ps, engine: None, "no earlier version"),
        (lambda ps, engine: (ps.publish("a", A, engine), ps.unregister_checkpoint("a")), "no longer registered"),
        (
            lambda ps, engine: (ps.publish("a", A, engine), ps.publish("c", C, engine, only=["w0"])),
            "'c'.* leaves out bad, w1",
        ),
    ],
)
def test_with_nothing_to_restore_it_stays_paused_until_an_update_succeeds(ps, vllm, history, reason):
    server = vllm()
    engine = VllmEngine(server.url)
    history(ps, engine)
    served = len(server.served)
    server.fail_on("bad")
    with pytest.raises(WorkerError, match=f"stays paused until an update succeeds: .*{reason}"):
        ps.publish("b", BAD, engine)
    assert (server.paused, server.version, len(server.served)) == (True, "incomplete", served)

    # Nor does another job let it serve, by failing before it has changed anything.
    server.before["collective_rpc"] = lambda body: (500, None) if operation_in(body) == "load" else None
    with ParameterServer(device="cpu") as other, pytest.raises(RemoteError, match="stays paused, as it was before"):
        other.publish("b", B, engine)
    assert server.paused
    server.before.clear()
    ps.publish("b", B, engine)
    assert not server.paused


def test_a_failed_rollback_leaves_it_paused(ps, vllm):
    server = vllm()
    ps.publish("a", A, VllmEngine(server.url))
    server.fail_on("w5")
    with pytest.raises(WorkerError, match=r"stays paused until an update succeeds: .*cannot load w5"):
        ps.publish("b", B, VllmEngine(server.url))
    assert (server.paused, len(server.served)) == (True, 1)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda body: (422, body), "answered 422"),
        (lambda body: (200, {"results": [{"error": f"no use for {body}"}]}), "no use for"),
        (lambda body: (200, {"results": [None]}), "did not take the update"),
    ],
)
def test_an_engine_that_took_nothing_resumes_as_it_was(ps, vllm, answer, cause, caplog):
    server, sent = vllm(), []
    server.version = "from disk"
    server.before["collective_rpc"] = lambda body: operation_in(body) == "load" and (sent.append(body) or answer(body))
    with caplog.at_level(logging.DEBUG), pytest.raises(RemoteError, match=f"(?s){cause}.*is unchanged, and") as caught:
        ps.publish("a", A, VllmEngine(server.url))
    assert (server.paused, server.version) == (False, "from disk")
    secret = sent[0]["args"][0]["CPU-0"].rpartition("=")[2]
    assert secret not in "".join(map(str, causes(caught.value))) + caplog.text


@pytest.mark.slow
def test_a_pause_that_never_ends_is_taken_back(ps, vllm):
    server, resumed = vllm(), threading.Event()
    server.before["pause"] = lambda body: resumed.wait(30) and (500, None)
    server.before["resume"] = lambda body: resumed.set()
    with pytest.raises(RemoteError, match=r"(?s)at step 'pause'.*is unchanged, and serves"):
        ps.publish("a", A, VllmEngine(server.url), timeout=2)
    assert server.served == [[{}]]


def test_after_a_subset_a_tensor_that_failed_to_load_may_have_changed(ps, vllm):
    server = vllm()
    engine = VllmEngine(server.url)
    ps.publish("a", A, engine)
    ps.publish("c", C, engine, only=["w0"])
    server.fail_on("w1")
    with pytest.raises(WorkerError, match=r"stays paused .*'c'.* leaves out w1"):
        ps.publish("b", B, engine, only=["w0", "w1"])
    assert server.weights[0]["w1"] == fingerprints(B)["w1"]
    assert server.paused


def test_a_cache_that_cannot_be_reset_fails_the_update(ps, vllm):
    server = vllm()
    server.described["pauses_in_core"] = False  # vLLM's own pause may hide a reset that has failed.
    ps.publish("a", A, VllmEngine(server.url))
    answers = [(200, {"success": False})]
    server.before["reset_prefix_cache"] = lambda body: answers.pop() if answers else None
    with pytest.raises(RemoteError, match=r"(?s)prefix cache.*was restored to 'a'"):
        ps.publish("b", B, VllmEngine(server.url))
    assert server.served == [[fingerprints(A)]] * 2


def test_a_refusal_to_resume_is_told(ps, vllm):
    server = vllm()
    server.before["resume"] = lambda body: (500, None)
    with pytest.raises(RemoteError, match="hold all of 'a', but may stay paused"):
        ps.publish("a", A, VllmEngine(server.url))


def test_a_sleeping_engine_serves_only_once_it_has_all_weights(ps, vllm):
    server = vllm()
    engine = VllmEngine(server.url, wake=True)
    server.route_sleep({}, None)
    server.fail_on("bad")
    with pytest.raises(WorkerError, match="stays paused"):
        ps.publish("a", BAD, engine)
    assert server.asleep == {"kv_cache"}
    server.asleep = set()  # Now only the pause keeps it from serving, and a bare wake-up would end that.
    ps.publish("a", A, engine)
    assert not server.asleep
    assert server.served
    assert all(weights.items() >= fingerprints(A).items() for (weights,) in server.served)


@pytest.mark.parametrize("form", [dict, list])
def test_request_inference_to_update(ps, vllm, form):
    server = vllm()
    url = f"{server.url}/collective_rpc"
    ps.publish("a", A, lambda paths: request_inference_to_update(url, form(paths)))
    assert server.weights == [fingerprints(A)]
    with pytest.raises(CheckpointEngineError, match="zmq_handle must be"):  # It came back as a value.
        request_inference_to_update(url, form([("CPU-0", "ipc://nothing")]))


@pytest.mark.parametrize("first", [{"source": A, "only": ["w0"]}, {"source": {"w0": A["w0"]}}])
def test_a_part_neither_restores_nor_resumes_a_whole(ps, vllm, first):
    server = vllm()
    engine = VllmEngine(server.url)
    ps.publish("a", target=engine, **first)
    server.fail_on("w5")
    with pytest.raises(WorkerError, match="stays paused"):
        ps.publish("b", B, engine)
    with pytest.raises(UsageError, match="without only="):
        ps.publish("c", C, engine, only=["w0"])
    assert (server.paused, len(server.served)) == (True, 1)


def test_a_password_in_a_url_stays_out_of_the_log(ps, vllm, caplog):
    caplog.set_level("INFO")
    ps.publish("a", A, VllmEngine(vllm().url.replace("://", "://me:hunter2@")))
    assert "/resume" in caplog.text
    assert "hunter2" not in caplog.text
