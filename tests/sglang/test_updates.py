"""Updates through SGLang's own route, judged against a normal load: by every tensor, and by what the server answers."""

import json
import os
import subprocess
import sys

import pytest

from checkpoint_engine.errors import WorkerError
from tests.sglang.scene import DUMMY, Scene
from tests.sglang.servers import KEY

CASES = {  # The model, more flags, and the largest share of its bytes that a worker may get.
    "dense": ({"kind": "llama"}, 0.52),
    "tied head and biases": ({"kind": "qwen2"}, 0.52),
    "fused qkv": ({"kind": "phi3"}, 0.52),
    "experts": ({"kind": "qwen3_moe"}, 0.52),
    # SGLang's experts for the CPU cannot generate when each worker has only some.
    "expert parallel": ({"kind": "qwen3_moe", "flags": ("--ep-size", "2"), "generates": False}, 0.52),
    # Most of this one is replicated, or is `kv_b_proj`, from which the loader computes.
    "latent attention": ({"kind": "deepseek_v3"}, 0.83),
    # On the CPU, SGLang pads the heads. The second worker's are all padding, which only the loader zeroes.
    "padding": ({"kind": "llama", "num_key_value_heads": 1}, 1),
}


@pytest.mark.parametrize(("model", "share"), CASES.values(), ids=CASES)
def test_two_workers_load_exactly_from_slices(launcher, tmp_path, model, share):
    with Scene(launcher, tmp_path, **model).running(*DUMMY) as scene:
        assert scene.observe() != scene.normal
        for step, tensors in enumerate([scene.weights, scene.other, scene.weights]):
            report = scene.publish(str(step), tensors)
            assert (scene.observe() == scene.normal) is (tensors is scene.weights)
            assert (scene.server.version, report.missing, report.ignored) == (report.version, (), ())
            assert max(worker.delivered_bytes for worker in report.workers) <= share * report.total_bytes
            assert min(worker.buckets for worker in report.workers) > 5


@pytest.mark.parametrize(
    ("model", "env"),
    [
        ({"kind": "deepseek_v3"}, {"PS_SGLANG_TRACE": "0"}),
        ({"kind": "qwen3_moe", "flags": ("--ep-size", "2", "--enable-eplb"), "generates": False}, {}),
    ],
    ids=["turned off", "experts that move"],
)
def test_workers_that_take_all(launcher, tmp_path, model, env):
    with Scene(launcher, tmp_path, **model).running(*DUMMY, env=env) as scene:
        report = scene.publish("a", scene.weights)
        assert scene.observe() == scene.normal
        assert [worker.delivered_bytes for worker in report.workers] == [report.total_bytes] * 2


def test_a_draft_model_takes_all_after_the_main_one_has_its_slices(launcher, tmp_path):
    flags = (
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", str(tmp_path / "model")),
        *("--speculative-num-steps", "1", "--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "2"),
    )
    with Scene(launcher, tmp_path, "llama", flags=flags, generates=False).running(*DUMMY) as scene:
        report = scene.publish("a", scene.weights)
        assert scene.observe() == scene.normal
        assert any(name.startswith("draft.") for name in scene.normal[0][0])
        assert [round(worker.delivered_bytes / report.total_bytes, 1) for worker in report.workers] == [0.5, 1, 0.5, 1]


def test_a_load_that_fails_midway_is_undone(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama").running(*DUMMY, env={"PS_SGLANG_TRACE": "0"}) as scene:
        version = scene.publish("good", scene.weights).version
        last = "model.layers.1.post_attention_layernorm.weight"
        with pytest.raises(WorkerError, match="was restored to 'good', and serves"):
            scene.publish("bad", scene.other | {last: scene.other[last][:-1]})
        assert (scene.observe(), scene.server.version) == (scene.normal, version)


def test_its_ranks_can_publish_in_the_background(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama").running(*DUMMY) as scene:

        def publish(state, engine, *versions):
            sources = [None if state.rank else tensors for tensors in versions]
            return [state.ps.publish_async(str(n), source, engine) for n, source in enumerate(sources)][-1].result()

        report = scene.job.each(publish, scene.server.engine, scene.other, scene.weights)[0]
        assert (scene.observe(), scene.server.version, report.route) == (scene.normal, report.version, "remote")


def test_a_request_in_flight_outlives_an_update(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama", workers=1).running(*DUMMY) as scene:
        request = scene.server.request(tokens=400, stream=True, input_ids=[7, 8, 9])
        with scene.server.http.stream("POST", "/generate", json=request) as response:
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {"))
            next(events)
            scene.publish("a", scene.weights)
            assert json.loads([*events][-1])["meta_info"]["completion_tokens"] == 400
        assert scene.observe() == scene.normal


def test_the_command_gives_a_waiting_server_its_first_weights(launcher, tmp_path):
    scene = Scene(launcher, tmp_path, "llama", workers=1)
    with scene.running(*DUMMY, "--checkpoint-engine-wait-weights-before-ready"):
        flags = [
            "--engine=sglang",
            f"--endpoint={scene.server.url}",
            f"--checkpoint-path={scene.model}",
            "--device=cpu",
        ]
        command = [sys.executable, "-m", "checkpoint_engine", "update", *flags]
        subprocess.run(command, env={**os.environ, "SGLANG_ADMIN_API_KEY": KEY}, check=True)
        assert scene.observe() == scene.normal
