"""SmolLM2-135M at TP=1."""

from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine
from tests.support.jobs import bucket_setting
from tests.vllm import models
from tests.vllm.servers import DUMMY, WITH_EXTENSION

LONG = list(range(100, 240))  # More than a block, so that the prefix cache keeps some of it.


@pytest.fixture(scope="module")
def smol(serve):
    folder = models.smollm()
    reference, server = serve(folder, (), (*DUMMY, *WITH_EXTENSION))
    short, long = reference.answer(), reference.answer(LONG, 1)
    assert server.answer() != short
    return SimpleNamespace(
        a=folder, b=models.weights(folder, 1), server=server, plain=reference, short=short, long=long
    )


def test_a_then_b_then_a_equals_a_normal_load(smol, ps, route, monkeypatch):
    for name, value in bucket_setting(500_000).items():  # Less than q: so q, k and v are in different buckets.
        monkeypatch.setenv(name, value)
    server, engine = smol.server, VllmEngine(smol.server.url)
    ps.publish("a", smol.a, engine)
    assert server.answer() == smol.short
    ps.publish("b", smol.b, engine)
    assert server.answer(LONG, 1) != smol.long
    report = ps.publish("a again", smol.a, engine)
    assert server.answer(LONG, 1) == smol.long  # Nothing of B's is left in the cache.
    assert server.answer() == smol.short
    assert (report.route, server.get("/weight_info")) == (route, report.version)
    print(report)


def test_a_server_without_the_receiver_is_refused_and_unharmed(smol, ps):
    with pytest.raises(RuntimeError, match="--worker-extension-cls"):
        ps.publish("b", {}, VllmEngine(smol.plain.url))
    assert smol.plain.answer() == smol.short
