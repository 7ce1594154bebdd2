"""Ray's actors as engines, the example, and verl. The cluster has a network namespace with no way out."""

import json

import pytest
import torch

from checkpoint_engine import ParameterServer, VllmEngine, errors
from tests.support import tiny
from tests.support.actors import wait_until
from tests.support.engines import A, B, losing_one_answer
from tests.vllm import models
from tests.vllm.objects import LONG, OPTIONS, alike, answer
from tests.vllm.ray_cluster import run_colocated_verl, run_script


def test_an_actor_of_llm_generates_while_it_is_updated(cluster, tmp_path):
    def life(state, folder):
        import ray
        from vllm import LLM

        class Rollout(LLM):
            def answer(self):
                return answer(self, LONG)

        actor = ray.remote(Rollout).remote(str(folder), **OPTIONS, dtype="float32")
        a, engine, answers = ray.get(actor.answer.remote()), VllmEngine(actor), []
        with ParameterServer(timeout=60) as ps:
            ps.publish("b", models.weights(folder, B), engine)
            b = ray.get(actor.answer.remote())
            for step, seed in enumerate([A, B, A]):
                future = ps.publish_async(str(step), models.weights(folder, seed), engine)
                while not future.done():
                    answers.append(ray.get(actor.answer.remote()))
                future.result()
            assert (alike(a, b), alike(ray.get(actor.answer.remote()), a)) == (False, True)
            assert all(alike(found, a) or alike(found, b) for found in answers)  # Never from a stale cache.
            with losing_one_answer(engine), pytest.raises(errors.RemoteError, match="until an update succeeds"):
                ps.publish("failing", models.weights(folder, B), engine, keep=1)
            wait_until(lambda: "an update has failed halfway" in str(actor.answer.remote().future().exception()))
            ps.publish("whole", models.weights(folder, A), engine)
            assert alike(ray.get(actor.answer.remote()), a)
            ray.kill(actor)
            with pytest.raises(errors.PeerTimeoutError, match="it has died"):
                ps.publish("dead", models.weights(folder, B), engine, skip_after=0)

    cluster.run(life, models.dense(tmp_path))


@pytest.mark.exhaustive
def test_the_example_replaces_a_killed_engine(cluster, tmp_path):
    tiny.build("llama", torch.float32).save_pretrained(tmp_path)
    options = ["--trainers=2", "--engine-options", json.dumps(OPTIONS | {"dtype": "float32"})]
    output = run_script(cluster, "examples/ray_actors.py", tmp_path, *options)
    rows = [line.replace("engines'", "").split()[4:] for line in output.splitlines() if line.startswith("step ")]
    losses = [list(map(float, row)) for row in rows]
    assert [len(row) - 1 for row in losses] == [2, 2, 1, 2]
    assert all(served == pytest.approx([trained] * len(served), abs=2e-4) for trained, *served in losses)
    assert len({row[0] for row in losses}) == 4


def test_verl_syncs_through_the_backend(cluster, tmp_path):
    script = ["-m", "tests.vllm.verl_script", models.dense(tmp_path)]
    assert "all syncs arrived" in run_script(cluster, *script, VLLM_ENABLE_V1_MULTIPROCESSING="0")


def test_verls_colocated_trainer_publishes_slices_with_no_gather(cluster, tmp_path):
    """With verl's defaults: FSDP1, two workers of one replica on dummy weights, and a sleep at level 2."""
    run_colocated_verl(cluster, tmp_path, "qwen3_moe")
