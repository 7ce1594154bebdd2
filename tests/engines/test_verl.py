"""The failures of verl's backend, with stand-ins for verl and Ray. Two actors, then one rollout worker."""

import asyncio
import sys
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine import errors
from tests.support.tensors import fingerprints, model


def start(state):
    registry = SimpleNamespace(register=lambda name: lambda backend: backend)
    sys.modules["verl"] = SimpleNamespace(__version__="0.9.1")
    sys.modules["verl.checkpoint_engine.base"] = SimpleNamespace(
        CheckpointEngine=object, CheckpointEngineRegistry=registry
    )
    sys.modules["ray"] = SimpleNamespace(util=SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1"))
    from checkpoint_engine.integrations.verl import Backend

    state.backend = Backend(0)


def on_all(workers, function):
    return [reply.result() for reply in [worker.submit(function, rank) for rank, worker in enumerate(workers)]]


def build(workers):
    """As verl's manager does before each sync."""
    metadata = on_all(workers, lambda state, rank: state.backend.prepare())

    def join(state, rank):
        actors, rollouts = state.backend.build_topology(2, 1, metadata)
        state.backend.init_process_group(**{key: [*actors[key], *rollouts[key]][rank] for key in actors})

    on_all(workers, join)


def send(state, weights):
    state.left = iter(weights.items())
    return asyncio.run(state.backend.send_weights(state.left))


def receive(state):
    async def take():
        return fingerprints([pair async for pair in state.backend.receive_weights()])

    return asyncio.run(take())


def sync(workers, first, second):
    build(workers)
    replies = [workers[0].submit(send, first), workers[1].submit(send, second), workers[2].submit(receive)]
    return [reply.outcome() for reply in replies]


@pytest.fixture
def workers(actors):
    """Whatever the test has done to them, their next sync works."""
    workers = [actors.start() for _ in range(3)]
    on_all(workers, lambda state, rank: start(state))
    yield workers
    (metrics, _), _, received = sync(workers, model(1), model(1))
    assert received == (fingerprints(model(1)), None)
    assert metrics["checkpoint_engine/total_bytes"] == sum(tensor.nbytes for tensor in model().values())


def test_actors_that_are_given_different_tensors_send_nothing(workers):
    """As stages of a pipeline would be. Each would leave half of its own to the other."""
    for _, error in sync(workers, model(prefix="first"), model(prefix="second")):
        assert isinstance(error, errors.SourceError)
        assert "the tensors that verl gives to each actor" in str(error)


def test_an_actor_that_fails_still_takes_part_in_the_gathers(workers):
    broken = {"hollow": torch.empty(3, device="meta"), **model()}
    for _, error in sync(workers, broken, broken):
        assert "on the meta device" in str(error)
    assert workers[0].run(lambda state: list(state.left)) == []


def test_the_next_sync_frees_actors_from_a_rollout_that_never_came(workers):
    build(workers)
    waiting = [worker.submit(send, model()) for worker in workers[:2]]
    workers[2].run(lambda state: state.backend.prepare())
    for reply in waiting:
        assert isinstance(reply.outcome()[1], errors.PeerDiedError)
