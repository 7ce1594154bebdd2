"""`--load-format checkpoint_engine`, in a folder with no weight files. A normal load is the reference."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from checkpoint_engine import ParameterServer, SglangEngine
from checkpoint_engine.errors import CheckpointEngineError
from tests.models import trainers
from tests.sglang.scene import Scene
from tests.sglang.servers import AUTHORISED, Server
from tests.support.actors import wait_until
from tests.support.forking import has_ended

FROM_TRAINER = ("--load-format", "checkpoint_engine")
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def scene(launcher, tmp_path_factory):
    """Its model has a buffer that no checkpoint has."""
    return Scene(
        launcher, tmp_path_factory.mktemp("scene"), "gemma2", hidden_act="gelu_pytorch_tanh", sliding_window=64
    )


@pytest.fixture
def metas(tmp_path):
    return tmp_path / "metas.json"


@pytest.fixture
def trainer(metas):
    with ParameterServer(device="cpu", metas_file=metas, timeout=120) as ps:
        yield ps


@pytest.fixture
def start(launcher, tmp_path):
    def start(scene, *flags, metas="", **options):
        (bare := tmp_path / "bare").mkdir(exist_ok=True)
        shutil.copy(scene.model / "config.json", bare)
        env = {"PS_METAS": str(metas)} if metas else {}
        return closing(Server(launcher, tmp_path, bare, *FROM_TRAINER, *flags, env=env, **options))

    return start


def observe(server):
    return server.checksums(), server.answer()


def is_healthy(server):
    return server.http.get("/health").is_success


def test_an_engine_starts_and_restarts_from_the_running_job(scene, start, trainer, metas):
    with start(scene, "--tp-size", "2", metas=metas) as server:
        wait_until(lambda: "waiting for a version" in server.log() or has_ended(server._process), seconds=400)
        trainer.publish("0", scene.weights, [], version="0")
        assert (server.wait().version, observe(server)) == ("0", scene.normal)
        meta = server.http.post("/generate", json=server.request()).json()["meta_info"]
        assert meta["weight_version"] == "0"
        trainer.publish("1", scene.weights | {NORM: scene.other[NORM]}, server.engine, version="1")
        trainer.publish("2", scene.weights, server.engine, version="2", only=[NORM])
        with pytest.raises(CheckpointEngineError, match="start SGLang with --enable-lora"):
            trainer.publish("lora", trainers.build("lora"), server.engine, adapter="policy")
    with start(scene, "--tp-size", "2", metas=metas) as server:
        assert (server.wait().version, observe(server)) == ("2", scene.normal)
        trainer.publish("3", scene.other, server.engine, version="3", only=[NORM])  # Its records name what it holds.
        assert server.version == "3"
        assert observe(server) != scene.normal


def test_an_engine_starts_for_a_first_publish_that_waits_for_it(scene, start, trainer, metas):
    with start(scene, "--tp-size", "2", metas=metas) as server:
        trainer.publish("a", scene.weights, server.engine, version="a")
        assert (server.version, observe(server)) == ("a", scene.normal)


def held_request(server, pool):
    request = pool.submit(server.answer)
    with pytest.raises(TimeoutError):
        request.result(1)
    return request


def test_an_empty_engine_holds_requests_and_its_warm_up(scene, start, ps):
    with ThreadPoolExecutor() as pool, start(scene, "--tp-size", "2", warm_up=True) as server:
        refusal = server.wait().http.post("/continue_generation", json={}, headers=AUTHORISED)
        assert (refusal.status_code, "until its first update" in refusal.text) == (400, True)
        early, engine = held_request(server, pool), SglangEngine(server.url, pause="abort", headers=AUTHORISED)
        with pytest.raises(CheckpointEngineError, match=r"(?s)--load-format checkpoint_engine.*stays paused"):
            ps.publish("part", {NORM: scene.weights[NORM]}, engine)
        assert not (early.done() or is_healthy(server))
        ps.publish("a", scene.weights, engine, version="a")
        assert (early.result(), server.version) == (scene.normal[1], "a")
        wait_until(lambda: is_healthy(server), seconds=120)


def test_a_req_func_resumes_an_empty_engine_and_sets_its_version(scene, start, ps):
    def req_func(paths):
        body = {"zmq_handles": dict(paths)}
        server.http.post("/update_weights_from_ipc", json=body, headers=AUTHORISED).raise_for_status()

    with ThreadPoolExecutor() as pool, start(scene) as server:
        early = held_request(server.wait(), pool)
        first = ps.publish("a", scene.weights, req_func)
        assert (early.result(), server.version) == (server.answer(), first.version)
        second = ps.publish("b", scene.other, req_func)
        assert server.version == second.version
        assert server.answer() != early.result()


def test_an_engine_exits_if_the_version_leaves_out_a_layer(scene, start, trainer, metas):
    trainer.publish("a", {name: tensor for name, tensor in scene.weights.items() if name != NORM}, [])
    with start(scene, metas=metas) as server:
        wait_until(lambda: has_ended(server._process), seconds=400)
        assert f"cannot start from PS_METAS: {NORM}" in server.log()


def speculating(draft):
    return (
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", str(draft)),
        *("--speculative-num-steps", "1", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "2"),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_empty", [False, True], ids=["a version", "empty"])
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", ("--pp-size", "2")),
        ("llama", ("--dp-size", "2")),
        ("llama", ("--tokenizer-worker-num", "2")),
        ("deepseek_v3", ()),
    ],
    ids=["pipeline stages", "replicas", "tokenizer managers", "latent attention"],
)
def test_other_engines(launcher, tmp_path, start, trainer, metas, kind, flags, is_empty):
    scene = Scene(launcher, tmp_path, kind, workers=1, flags=flags)
    normal = scene.normal
    if not is_empty:
        trainer.publish("a", scene.weights, [], version="a")
    with start(scene, *flags, metas=metas) as server:
        if is_empty:
            trainer.publish("a", scene.weights, server.engine, version="a")
        server.wait()
        assert [observe(server) for _ in range(4)] == [normal] * 4
        assert {server.version for _ in range(8)} == {"a"}


@pytest.mark.parametrize("has_files", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_draft_model_is_read_from_its_own_files_or_takes_the_version(
    launcher, tmp_path, start, trainer, metas, has_files
):
    scene = Scene(launcher, tmp_path, "llama", workers=1, flags=speculating(tmp_path / "model"), generates=False)
    trainer.publish("a", scene.weights, [])
    with start(scene, *speculating(tmp_path / ("model" if has_files else "bare")), metas=metas) as server:
        assert server.wait().checksums() == scene.normal[0]
