"""Two data-parallel replicas of a mixture of experts, each with a server, as behind an external load balancer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.errors import RemoteError, UsageError
from tests.support.actors import wait_until
from tests.support.engines import A, B, losing_one_answer
from tests.support.jobs import free_port
from tests.vllm import models
from tests.vllm.objects import alike
from tests.vllm.servers import WITH_INSPECTOR, a_long_request


def test_replicas_in_lockstep_are_updated_together_or_refused(serve, ps, tmp_path):
    flags = ("--dtype", "float32", "-dp", "2", "--data-parallel-rpc-port", str(free_port(2)), *WITH_INSPECTOR)
    servers = serve(models.mixture(tmp_path), *[(*flags, "--data-parallel-rank", rank) for rank in "01"])
    engines = [VllmEngine(server.url) for server in servers]
    a, b = (models.weights(tmp_path, seed) for seed in (A, B))

    weights, answer = [server.weights() for server in servers], servers[0].answer()

    def are_as_at_first():
        same_weights = [server.weights() for server in servers] == weights
        return [same_weights, *(alike(server.answer(), answer) for server in servers)]

    with pytest.raises(UsageError, match="pause only together: pass rolling=2"):
        ps.publish("b", b, engines, rolling=1)
    with pytest.raises(UsageError, match="Pass all of them"):
        ps.publish("b", b, engines[1], skip_after=0)
    ps.publish("b", b, engines, rolling=2, timeout=60)
    assert are_as_at_first() == [False] * 3
    ps.publish("a", a, engines, timeout=60)
    with losing_one_answer(engines[1]), pytest.raises(RemoteError) as caught:
        ps.publish("b again", b, engines, timeout=60)
    assert (str(caught.value).count("was restored to 'a', and serves"), are_as_at_first()) == (2, [True] * 3)

    with a_long_request(servers[0]):
        with pytest.raises(RemoteError, match="at step 'pause'"):
            ps.update("a", engines, timeout=2)
        wait_until(lambda: not any(server.get("/is_paused") for server in servers))
    ps.update("a", engines, timeout=60)
    assert are_as_at_first() == [True] * 3

    with a_long_request(servers[0]), ThreadPoolExecutor() as pool:  # Only the first replica has cause to refuse.
        list(pool.map(lambda server: server.http.post("/sleep?level=1&mode=keep").raise_for_status(), servers))
        with pytest.raises(RemoteError, match="1 requests have begun"):
            ps.update("a", [VllmEngine(server.url, wake=True) for server in servers], timeout=20)
        ps.update("a", [VllmEngine(server.url, wake=True, pause="keep") for server in servers], timeout=20)
    assert are_as_at_first() == [True] * 3
