"""A call that can be refused beforehand changes nothing."""

import asyncio
import logging
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import xxhash

from checkpoint_engine import ParameterServer, Piece, SglangEngine, errors
from tests.support.jobs import delivered, load
from tests.support.stand_ins import Sglang
from tests.support.tensors import fingerprints, model


def take(ps):
    return lambda paths: load(paths[ps.rank][1])


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


MISTAKES = {
    "a misspelt option": (lambda: {"dtpye": torch.float16}, "no option dtpye="),
    "a wrong dtype": (lambda: {"dtype": torch.int8}, "floating-point"),
    "a wrong keep": (lambda: {"keep": -1}, "keep must be"),
    "a name in use": (lambda: {"checkpoint_name": "by hand"}, "already registered"),
    "no source at all": (lambda: {"source": 7}, "a source is"),
    "a missing folder": (lambda: {"source": "/no/such/folder"}, "No such file"),
    "a meta tensor": (lambda: {"source": {**model(), "m": torch.empty(2, device="meta")}}, "meta device"),
    "a freed tensor": (lambda: {"source": {**model(), "f": freed()}}, "has been freed"),
    "tensors with no names": (lambda: {"source": iter(model().values())}, "pairs"),
    "a gap": (lambda: {"source": {"w": Piece(torch.ones(2), (0,), (4,))}}, "no rank holds"),
    "an unknown base": (lambda: {"source": "/tmp", "base": "unknown"}, "unknown|not the folder of a delta"),
    "a wrong name in only": (lambda: {"only": ["absent"]}, "no tensor 'absent'"),
    "a wrong rank": (lambda: {"ranks": [3]}, "the ranks of this job"),
    "a wrong target": (lambda: {"target": 7}, "the target must be an engine .* not a int"),
    "an engine's class": (lambda: {"target": SglangEngine}, "not the class SglangEngine"),
    "a model for a target": (lambda: {"target": torch.nn.Linear(2, 2)}, "not a Linear"),
    "a model for a name": (lambda: {"checkpoint_name": torch.nn.Linear(2, 2)}, "must be a string, .* not a Linear"),
    "a hub's model": (lambda: {"source": "Qwen/Qwen3-0.6B"}, "download a hub's model first"),
    "an engine's option": (lambda: {"wake": True}, "go to VllmEngine or SglangEngine"),
    "a number for only": (lambda: {"only": 3}, "only must be a list"),
    "a string for rename": (lambda: {"rename": "w"}, "rename must be a function or a dict"),
    "a URL for an engine": (lambda: {"target": "http://localhost:8000"}, "expected engines"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_refused_publish_keeps_the_only_checkpoint(ps, mistake):
    ps.publish("only", model(1), take(ps), keep=1)
    ps.register_checkpoint("by hand", named_tensors=model(2))
    metas, (wrong, cause) = ps.get_metas(), MISTAKES[mistake]
    arguments = {"checkpoint_name": "next", "source": model(), "target": take(ps), "keep": 1, **wrong()}
    with pytest.raises(errors.CheckpointEngineError, match=cause) as caught:
        ps.publish(**arguments)
    assert "Traceback" not in str(caught.value)
    assert "Traceback" in caught.value.failures[0].traceback
    assert (delivered(ps, "only"), ps.get_metas()) == (fingerprints(model(1)), metas)
    ps.publish("next", model(), take(ps), keep=1)


@pytest.mark.parametrize("form", [dict, iter])
def test_nor_does_an_engine_that_cannot_take_it_cost_the_checkpoint(ps, form):
    ps.publish("only", model(1), take(ps), keep=1)
    with closing(Sglang(admin_key="")) as server, pytest.raises(errors.CheckpointEngineError, match="answers 403"):
        ps.publish("next", form(model().items()), SglangEngine(server.url), keep=1)
    assert delivered(ps, "only") == fingerprints(model(1))


@pytest.mark.parametrize("wrong", [{"dtpye": None}, {"verify": True}, {"keep": 0}, {"target": 7}], ids=str)
def test_a_mistake_on_one_rank_evicts_on_none(job, wrong):
    def publish(state, name, wrong):
        arguments = {"target": take(state.ps), "keep": 1, **(wrong if state.rank == 1 else {})}
        state.ps.publish(name, model(state.rank, prefix=f"{name}{state.rank}."), **arguments)

    pair = job(2)
    pair.each(publish, "a", {})
    assert all(isinstance(error, errors.CheckpointEngineError) for error in pair.errors(publish, "b", wrong))
    assert pair.update("a") == [fingerprints({**model(0, prefix="a0."), **model(1, prefix="a1.")})] * 2


def test_a_refused_call_leaves_loaded_metas_in_force(ps):
    ps.publish("a", model(), take(ps))
    with ParameterServer(device="cpu") as joiner:
        joiner.load_metas(ps.get_metas())
        with pytest.raises(errors.UsageError):
            joiner.publish("b", model(1), take(joiner), dtpye=None)
        with pytest.raises(errors.CheckpointEngineError):
            joiner.fetch("b", {"not": "metas"})
        assert delivered(joiner, "any name") == fingerprints(model())


def test_a_name_that_is_about_to_be_evicted_may_be_used_again(ps):
    for step in range(4):
        ps.publish(f"slot {step % 2}", model(step), take(ps))
    assert [delivered(ps, f"slot {slot}") for slot in (0, 1)] == [fingerprints(model(2)), fingerprints(model(3))]


def test_half_of_a_published_checkpoint_is_never_gathered(job):
    pair = job(2)
    pair.each(lambda state: state.ps.publish("a", model(state.rank, prefix=f"r{state.rank}."), take(state.ps)))
    pair.ranks[1].run(lambda state: state.ps.unregister_checkpoint("a"))
    for error in pair.errors(lambda state: state.ps.gather_metas("a")):
        assert isinstance(error, errors.DisagreementError)
        assert "the part of 'a' on rank 1 is gone" in str(error)


def test_an_async_req_func_is_run(ps):
    got = {}

    async def req_func(paths):
        got.update(await asyncio.to_thread(load, paths[0][1]))

    ps.publish("a", model(), req_func, timeout=20)
    assert got == fingerprints(model())


def test_ranks_with_one_model_hash_it_once_and_are_told_what_to_pass(job):
    def publish(state, name, **options):
        with (
            patch.object(xxhash, "xxh3_64_intdigest", wraps=xxhash.xxh3_64_intdigest) as hashing,
            patch.object(logging.Logger, "warning") as warning,
        ):
            state.ps.publish(name, model(), take(state.ps), **options)
        tensors = [call for call in hashing.call_args_list if isinstance(call.args[0], memoryview)]
        return len(tensors), sum("replicated=True" in call.args[0] for call in warning.call_args_list)

    four = job(4)
    assert four.each(publish, "a") == [(12, 1), (12, 0), (12, 0), (12, 0)]
    assert four.each(publish, "b") == [(12, 0)] * 4
    assert four.each(publish, "c", replicated=True) == [(9, 0), (3, 0), (3, 0), (3, 0)]
