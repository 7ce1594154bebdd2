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


@pytest.mark.parametrize("version", ["0.9.2", "0.15.1+cu129", "0.22.1"])
def test_an_old_release_is_refused_before_any_change(ps, vllm, version):
    server = of_release(vllm, version)
    with pytest.raises(RemoteError, match=r"an update needs 0\.23 or later"):
        ps.publish("a", A, VllmEngine(server.url))
    assert not {"pause", "collective_rpc"} & set(server.routes)


@pytest.mark.parametrize(("version", "resets"), [("0.23.0", 1), ("0.31.1", 1), ("0.32.0", 0), ("0.1.dev7", 0)])
def test_the_cache_is_reset_apart_only_where_the_pause_would_hide_a_failure(ps, vllm, version, resets):
    server = of_release(vllm, version)
    ps.publish("a", A, VllmEngine(server.url))
    assert (server.served, server.routes.count("reset_prefix_cache")) == ([[fingerprints(A)]], resets)


def test_workers_that_lack_the_extension_are_called_only_once(ps, vllm):
    server = vllm()
    server.before["collective_rpc"] = lambda body: (500, "Method 'checkpoint_engine_describe' is not implemented")
    with pytest.raises(RemoteError, match="lack this package's extension"):
        ps.publish("a", A, VllmEngine(server.url))
    assert server.routes.count("collective_rpc") == 1
