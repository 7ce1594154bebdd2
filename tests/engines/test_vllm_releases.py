"""The client against servers that lack a route or the extension. Real releases run in tests/vllm."""

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.errors import RemoteError
from tests.support.tensors import fingerprints, model

A = model(1)


def of_release(vllm, version):
    server = vllm()
    server.before["version"] = lambda body: (200, {"version": version})
    return server


@pytest.mark.parametrize(
    ("version", "pause", "native", "reason"),
    [
        ("0.9.2", "wait", False, "an update needs 0.10.2 or later"),
        ("0.11.0", "abort", False, "pause='abort' needs 0.12 or later"),
        ("0.15.1+cu129", "keep", False, "pause='keep' needs 0.16 or later"),
        ("0.25.1", "wait", True, "the native backend needs 0.26 or later"),
    ],
)
def test_what_a_release_cannot_do_is_refused_before_any_change(ps, vllm, version, pause, native, reason):
    server = of_release(vllm, version)
    if native:
        server.extension, server.backend = "", "checkpoint_engine"
    with pytest.raises(RemoteError, match=reason):
        ps.publish("a", A, VllmEngine(server.url, pause=pause))
    assert not {"pause", "collective_rpc"} & set(server.routes)


@pytest.mark.parametrize(
    ("version", "query"),
    [("0.12.0", {"wait_for_inflight_requests": "True"}), ("0.16.0", {"mode": "wait"}), ("0.1.dev7", {"mode": "wait"})],
)
def test_requests_in_flight_are_waited_for_in_the_words_of_the_release(ps, vllm, version, query):
    server = of_release(vllm, version)
    ps.publish("a", A, VllmEngine(server.url))
    assert ("pause", query) in server.calls


def test_a_release_that_cannot_pause_is_updated_with_a_warning(ps, vllm, caplog):
    server = of_release(vllm, "0.11.2")
    ps.publish("a", A, VllmEngine(server.url))
    assert (server.weights, "cannot pause" in caplog.text) == ([fingerprints(A)], True)
    server.fail_on("w1")
    with pytest.raises(RemoteError, match="cannot pause, so it may give WRONG ANSWERS"):
        ps.publish("b", model(2), VllmEngine(server.url))
    assert not {"pause", "resume"} & set(server.routes)


def test_workers_that_lack_the_extension_are_called_only_once(ps, vllm):
    server = vllm()
    server.before["collective_rpc"] = lambda body: (500, "Method 'checkpoint_engine_device_id' is not implemented")
    with pytest.raises(RemoteError, match="lack this package's extension"):
        ps.publish("a", A, VllmEngine(server.url))
    assert server.routes.count("collective_rpc") == 1
