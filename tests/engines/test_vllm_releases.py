"""The client against servers that lack a route or the extension. Real releases run in tests/vllm."""

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.errors import RemoteError
from checkpoint_engine.fleet.vllm.releases import warn_once_of_untested
from tests.support.tensors import fingerprints, model

A = model(1)


def of_release(vllm, version):
    server = vllm()
    server.described["release"] = version
    return server


@pytest.mark.parametrize("version", ["0.9.2", "0.15.1+cu129", "0.22.1"])
def test_an_old_release_is_refused_before_any_change(ps, vllm, version):
    server = of_release(vllm, version)
    with pytest.raises(RemoteError, match=r"an update needs 0\.23 or later"):
        ps.publish("a", A, VllmEngine(server.url))
    assert not {"pause", "collective_rpc"} & set(server.routes)


@pytest.mark.parametrize("pause", ["wait", "keep", "abort"])
@pytest.mark.parametrize("by_plugin", [True, False])
def test_new_requests_queue_with_and_without_the_plug_in(ps, vllm, pause, by_plugin):
    server = of_release(vllm, "0.36.0")
    server.described["pauses_in_core"] = by_plugin
    ps.publish("a", A, VllmEngine(server.url, pause=pause))
    assert (server.served, server.has_rejected, server.written_while_serving) == ([[fingerprints(A)]], False, False)
    assert server.routes.count("reset_prefix_cache") == (not by_plugin)


@pytest.mark.parametrize(("version", "warnings"), [("0.36.2", 0), ("0.37.0", 1), ("1.0.0", 1), ("0.1.dev7", 1)])
def test_a_release_newer_than_any_tested_gets_one_warning(ps, vllm, caplog, version, warnings):
    warn_once_of_untested.cache_clear()
    for name in "ab":
        server = of_release(vllm, version)
        server.described["pauses_in_core"] = not warnings
        ps.publish(name, A, VllmEngine(server.url))
        assert (server.served[-1], server.paused) == ([fingerprints(A)], False)
    assert caplog.text.count(f"vLLM {version} is newer than 0.36") == warnings


def test_workers_that_lack_the_extension_are_called_only_once(ps, vllm):
    server = vllm()
    server.before["collective_rpc"] = lambda body: (500, "Method 'checkpoint_engine_describe' is not implemented")
    with pytest.raises(RemoteError, match="lack this package's extension"):
        ps.publish("a", A, VllmEngine(server.url))
    assert server.routes.count("collective_rpc") == 1
