"""Syncs through verl's own manager and workers, on Ray. It never imports the backend: verl must find that."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig
from verl.workers.engine_workers import ActorRolloutRefWorker

from tests.vllm import models
from tests.vllm.objects import LONG, alike, answer, start_llm

BACKEND, FOLDER = "checkpoint_engine", Path(sys.argv[1])
CONFIG = CheckpointEngineConfig(backend=BACKEND, engine_kwargs={BACKEND: {"verify": True, "timeout": 60}})


class Actor(Worker):
    """The two methods of verl's actor that a sync uses, around a model engine that gathers as verl's do."""

    update_weights = ActorRolloutRefWorker.update_weights
    execute_checkpoint_engine = ActorRolloutRefWorker.execute_checkpoint_engine

    def __init__(self):
        super().__init__()
        torch.distributed.init_process_group("gloo")
        self.actor, self.seed = SimpleNamespace(engine=self), 0
        options = CONFIG.engine_kwargs[BACKEND]
        self.checkpoint_engine = CheckpointEngineRegistry.new(BACKEND, 1 << 20, is_master=not self.rank, **options)

    def get_per_tensor_param(self):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (self.world_size,))
        shards = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in models.weights(FOLDER, self.seed).items()}
        return ((name, shard.full_tensor()) for name, shard in shards.items()), None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self, seed):
        self.seed = seed

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def job(self):
        return id(self.checkpoint_engine._ps), self.checkpoint_engine._ps.world_size


class Adapter:
    """In place of verl's adapter for vLLM, which needs a GPU. It keeps every tensor until the last has come."""

    fails = False

    async def update_weights(self, weights, **options):
        self.weights = []
        async for pair in weights:
            self.weights.append(pair)
            if self.fails:
                self.fails = False
                raise OSError("the engine is full")


class Rollout(CheckpointEngineWorker):
    def __init__(self):
        super().__init__(SimpleNamespace(checkpoint_engine=CONFIG), None, Adapter())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def received(self):
        return self.server_adapter.weights

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def fail_once(self):
        self.server_adapter.fails = True


def group(kind, size, name):
    pool = RayResourcePool([size], use_gpu=False, name_prefix=name, max_colocate_count=1)
    env = {"PS_MAX_BUCKET_SIZE_GB": "0.0002"}
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind)), use_gpu=False, worker_env=env)


def replica(workers):
    return AsyncMock(workers=workers.workers)


def main():
    ray.init()
    actors, first, second = group(Actor, 2, "actors"), group(Rollout, 1, "first"), group(Rollout, 1, "second")
    manager, engine = CheckpointEngineManager(CONFIG, actors, [replica(first)]), SimpleNamespace()
    start_llm(engine, FOLDER, dtype="float32", distributed_executor_backend="uni")
    a = answer(engine.llm, LONG)

    def sync(seed, *rollouts):
        """Returns whether a real vLLM that loads what they received answers as after a normal load of A."""
        actors.train(seed)
        metrics, expected = manager.update_weights(seed), models.weights(FOLDER, seed)
        assert metrics["checkpoint_engine/total_bytes"] == sum(tensor.nbytes for tensor in expected.values())
        for rollout in rollouts:
            (received,) = rollout.received()
            assert sorted(name for name, _ in received) == sorted(expected)
            assert all(torch.equal(tensor, expected[name]) for name, tensor in received)
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(received)})
        engine.llm.reset_prefix_cache()
        return alike(answer(engine.llm, LONG), a)

    assert not sync(1, first)
    job = actors.job()
    assert sync(0, first)
    assert actors.job() == job

    manager.add_replicas([replica(second)])
    assert not sync(2, first, second)
    second.fail_once()
    with pytest.raises(Exception, match=r"the engine is full|stopped taking weights"):
        manager.update_weights(3)
    assert sync(0, first, second)

    ray.kill(first.workers[0])
    manager.remove_replicas(manager.replicas[:1])
    assert not sync(1, second)
    assert [size for _, size in actors.job()] == [3, 3]
    print("all syncs arrived")


if __name__ == "__main__":
    main()
