"""Workers that are paired with ranks, judged against a normal load: by every tensor, and by the server's answers."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from checkpoint_engine.errors import WorkerError
from tests.sglang.scene import DUMMY, Scene
from tests.sglang.servers import KEY
from tests.support.jobs import free_port

CASES = {  # The model, more flags, and the largest share of its bytes that a worker may get.
    "dense": ({"kind": "llama"}, 0.52),
    "tied head and biases": ({"kind": "qwen2"}, 0.52),
    "fused qkv": ({"kind": "phi3"}, 0.52),
    "experts": ({"kind": "qwen3_moe"}, 0.52),
    # SGLang's experts for the CPU cannot generate when each worker has only some.
    "expert parallel": ({"kind": "qwen3_moe", "flags": ("--ep-size", "2"), "generates": False}, 0.52),
    # Much of this one is replicated.
    "latent attention": ({"kind": "deepseek_v3"}, 0.7),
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


def test_a_load_that_fails_midway_is_undone(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama").running(*DUMMY, env={"PS_SGLANG_TRACE": "0"}) as scene:
        version = scene.publish("good", scene.weights).version
        last = "model.layers.1.post_attention_layernorm.weight"
        with pytest.raises(WorkerError, match="was restored to 'good', and serves"):
            scene.publish("bad", scene.other | {last: scene.other[last][:-1]})
        assert (scene.observe(), scene.server.version) == (scene.normal, version)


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


def test_sglangs_own_script_updates_a_server_in_both_its_ways(launcher, tmp_path):
    with Scene(launcher, tmp_path, "llama").running(*DUMMY) as scene:
        script = Path(find_spec("sglang").origin).parent / "srt/checkpoint_engine/update.py"
        ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port(2)}"]
        flags = [f"--endpoint={scene.server.url}", f"--checkpoint-path={scene.model}", f"--admin-api-key={KEY}"]
        flags += ["--inference-parallel-size=2", "--update-method=all", "--weight-version=7"]
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *ranks, script, *flags], check=True)
        assert (scene.observe(), scene.server.version) == (scene.normal, "7")
