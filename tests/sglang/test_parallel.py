"""The scenarios of all engines, on each of SGLang's kinds of parallelism."""

from contextlib import ExitStack, closing
from functools import partial

import pytest

from checkpoint_engine import SglangEngine
from checkpoint_engine.engines.sglang.contract import ROUTE
from tests.sglang.servers import AUTHORISED, Server
from tests.support.scenarios import Rig, Scenarios
from tests.vllm import tiny
from tests.vllm.scene import A, B

RIGS = {  # The flags of two servers, and a worker's largest share.
    "tensors and stages": (("--tp-size", "2"), ("--pp-size", "2"), 0.6),  # Both stages have the head.
    "replicas and attention": (
        ("--dp-size", "2", "--tokenizer-worker-num", "2"),
        ("--tp-size", "2", "--attn-dp-size", "2"),
        1,
    ),
}


class Float32Server(Server):
    """Its answers are close enough to compare across kinds of parallelism, and whatever is in its cache."""

    def __init__(self, *args):
        super().__init__(*args, "--dtype", "float32")

    def answer(self, tokens=4):
        return Approximate(number for step in self.sample(tokens) for choice in step for number in choice[:2])


class Approximate(list):
    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=1e-3)

    def __ne__(self, other):
        return not self == other


def start_rig(launcher, folder, *flags, share):
    saved = tiny.write(folder / "model", "qwen3_moe")

    def weights(seed):
        return {name: tensor.roll(seed - A, 0) for name, tensor in saved.items()}

    with ExitStack() as stack:
        servers = [stack.enter_context(closing(Float32Server(launcher, folder, folder / "model", *f))) for f in flags]
        normal, other = (server.wait().answer() for server in servers)
        assert normal == other
        yield Rig(servers, partial(SglangEngine, headers=AUTHORISED), weights, normal, share)


@pytest.fixture(scope="module", params=RIGS)
def each_rig(request, launcher, tmp_path_factory):
    *flags, share = RIGS[request.param]
    yield from start_rig(launcher, tmp_path_factory.mktemp("rig"), *flags, share=share)


@pytest.fixture
def rig(each_rig):
    return each_rig


class TestFromOneRank(Scenarios):
    def test_the_route_needs_the_key(self, rig):
        for server in rig.servers:
            assert server.http.post(ROUTE, json={"method": "describe", "arguments": []}).status_code == 401

    def test_a_server_that_its_user_has_paused_stays_paused(self, rig, ps):
        ps.publish("b", rig.weights(B), rig.engines())
        for server in rig.servers:
            server.post("/pause_generation", mode="retract")
        ps.publish("a", rig.weights(A), rig.engines())
        assert [engine.status(60).paused for engine in rig.engines()] == [True, True]
        for server in rig.servers:
            server.post("/continue_generation")
        assert rig.answers() == [rig.a] * 2
