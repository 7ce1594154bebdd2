"""The scenarios of all engines, on each of SGLang's kinds of parallelism."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pytest

from checkpoint_engine import SglangEngine
from checkpoint_engine.engines.sglang.contract import ROUTE
from checkpoint_engine.errors import RemoteError
from tests.sglang.servers import AUTHORISED, Server
from tests.support import tiny
from tests.support.engines import A, B, losing_one_answer
from tests.support.scenarios import Rig, Scenarios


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


@contextmanager
def rig_with(launcher, folder, *flags, share):
    """Each of `flags` is for one server."""
    saved = tiny.write(folder / "model", "qwen3_moe")

    def weights(seed):
        return {name: tensor.roll(seed - A, 0) for name, tensor in saved.items()}

    with ExitStack() as stack:
        servers = [stack.enter_context(closing(Float32Server(launcher, folder, folder / "model", *f))) for f in flags]
        normal, *others = (server.wait().answer() for server in servers)
        assert others == [normal] * len(others)
        yield Rig(servers, partial(SglangEngine, headers=AUTHORISED), weights, normal, share)


def test_data_parallel_attention(launcher, tmp_path, ps):
    """Its schedulers never sleep, which makes any test beside them slow."""
    with rig_with(launcher, tmp_path, ("--tp-size", "2", "--attn-dp-size", "2"), share=1) as rig:
        ps.publish("b", rig.weights(B), rig.engines())
        assert rig.a not in rig.answers() + rig.answers()  # Its replicas take turns.
        report = ps.publish("a", rig.weights(A), rig.engines(pause="wait"))
        with losing_one_answer(engine := rig.engines()[0]), pytest.raises(RemoteError, match="was restored to 'a'"):
            ps.publish("undone", rig.weights(B), engine)
        assert rig.answers() + rig.answers() == [rig.a] * 2
        assert max(worker.delivered_bytes for worker in report.workers) < 0.7 * report.total_bytes


@pytest.fixture(scope="module")
def tensors_and_stages(launcher, tmp_path_factory):
    flags, share = [("--tp-size", "2"), ("--pp-size", "2")], 0.61  # SGLang gives the first stage a head too.
    with rig_with(launcher, tmp_path_factory.mktemp("rig"), *flags, share=share) as rig:
        yield rig


@pytest.fixture(scope="module")
def replicas(launcher, tmp_path_factory):
    flags = [("--dp-size", "2", "--tokenizer-worker-num", "2"), ()]
    with rig_with(launcher, tmp_path_factory.mktemp("rig"), *flags, share=1) as rig:
        yield rig


@pytest.fixture
def rig(tensors_and_stages):
    return tensors_and_stages


@pytest.fixture(params=["tensors_and_stages", "replicas"])
def each_rig(request):
    return request.getfixturevalue(request.param)


class TestFromOneRank(Scenarios):
    def test_the_route_needs_the_key(self, each_rig):
        for server in each_rig.servers:
            assert server.http.post(ROUTE, json={"method": "describe", "arguments": []}).status_code == 401

    def test_a_server_that_its_user_has_paused_stays_paused(self, each_rig, ps):
        rig = each_rig
        ps.publish("b", rig.weights(B), rig.engines())
        for server in rig.servers:
            server.post("/pause_generation", mode="retract")
        ps.publish("a", rig.weights(A), rig.engines())
        assert [engine.status(60).paused for engine in rig.engines()] == [True, True]
        for server in rig.servers:
            server.post("/continue_generation")
        assert rig.answers() == [rig.a] * 2

    def test_every_tokenizer_manager_reports_the_version(self, replicas, ps):
        server = replicas.servers[0]
        ps.publish("a", replicas.weights(A), server.engine, version="with a space")
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda _: server.version, range(64))) == {"with a space"}
