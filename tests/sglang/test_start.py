"""`--load-format checkpoint_engine`, in a folder with no weight files. A normal load is the reference."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from safetensors.torch import load_file

from checkpoint_engine import ParameterServer, SglangEngine
from checkpoint_engine.errors import CheckpointEngineError, UsageError
from tests.sglang import adapters, objects, quantised
from tests.sglang.launch import bridge
from tests.sglang.scene import Scene
from tests.sglang.servers import AUTHORISED, ENV, Server
from tests.support import trainers
from tests.support.actors import wait_until
from tests.support.forking import has_ended
from tests.support.served import build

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
    def start(scene, *flags, metas="", env=(), **options):
        (bare := tmp_path / "bare").mkdir(exist_ok=True)
        shutil.copy(scene.model / "config.json", bare)
        env = dict(env, PS_METAS=str(metas)) if metas else dict(env)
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


@pytest.mark.exhaustive
def test_a_quantised_engine_starts_empty_unless_the_version_is_in_fp8(launcher, tmp_path, start, trainer, metas):
    scheme = quantised.BLOCKS, quantised.in_blocks
    model = quantised.Model(launcher, tmp_path, trainer, "qwen3_moe", *scheme, **quantised.SIZES)
    model.model, options = tmp_path / "model", {"metas": metas, "env": {"KERNELS": "hopper"}}
    with model.served("hopper") as normal:
        trainer.publish("wide", model.wide, [])
    with start(model, "--tp-size", "2", **options) as model.server:
        assert "it needs FP8" in model.server.wait().log()
        model.publish("quantised on the way", model.wide)
        assert model.observe() == normal
    with start(model, "--tp-size", "2", **options) as model.server:
        model.server.wait()
        assert model.observe() == normal


@pytest.mark.exhaustive
def test_files_are_read_when_it_is_asked_to(launcher, tmp_path, start):
    scene, adapter = Scene(launcher, tmp_path, "llama"), adapters.policy(**adapters.FILED)
    build("llama").save_pretrained(scene.model)
    adapter.save_pretrained(tmp_path / "adapter")
    with start(scene, *adapters.LORA, "--lora-paths", f"policy={tmp_path}/adapter/a0") as server:
        server.wait().post("/update_weights_from_disk", model_path=str(scene.model))
        assert adapters.answers_as(server, adapter)


def start_two_engine_objects(bare, model):
    bridge()
    request, metas = objects.REQUEST, f"{bare}/metas.json"
    with ParameterServer(device="cpu", metas_file=metas, timeout=120) as ps:
        llm = objects.start(bare, load_format="checkpoint_engine")
        with pytest.raises(UsageError, match="has no weights yet"):
            llm.generate(**request)
        ps.publish("a", load_file(f"{model}/model.safetensors"), SglangEngine(llm), version="a")
        updated = objects.numbers_in(llm.generate(**request))
        os.environ["PS_METAS"] = metas
        started = objects.start(bare, load_format="checkpoint_engine")
        assert started.get_model_info()["weight_version"] == "a"
        assert objects.numbers_in(started.generate(**request)).expected == updated
    print("both engines have answered", flush=True)


@pytest.mark.exhaustive
def test_an_engine_object_starts_empty_or_from_the_running_job(launcher, tmp_path):
    model = Scene(launcher, tmp_path, "llama").model
    shutil.copy(model / "config.json", tmp_path)
    env, command = {**os.environ, **ENV, "SGLANG_CACHE_DIR": str(tmp_path)}, [sys.executable, "-m", __name__]
    with open(tmp_path / "output", "w") as output:
        program = subprocess.Popen([*command, tmp_path, model], env=env, stdout=output, start_new_session=True)
    try:
        program.wait()
        assert "both engines have answered" in (tmp_path / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)


if __name__ == "__main__":
    start_two_engine_objects(*sys.argv[1:])
