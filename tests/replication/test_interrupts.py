"""Ctrl-C on one of two ranks during a fetch. Whatever is done next, workers get all of the model or an error."""

import random
import signal
import time
from unittest.mock import patch

import pytest

from checkpoint_engine.errors import CheckpointEngineError, DisagreementError
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.fetch import Fetcher
from tests.replication.steps import fetch, offer
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, model

WHOLE = fingerprints(model(count=40))
LOADED = "<loaded metas>"


@pytest.fixture
def metas(source):
    return offer(source, "theirs", model(count=40))


@pytest.fixture
def pair(job):
    return job(2, workers=[None] * 2)


def gather(state, name):
    state.ps.gather_metas(name)


def update(state, name):
    return delivered(state.ps, name, verify=True, timeout=30)


def update_from_metas(state, name, metas):
    state.ps.load_metas(metas)
    return update(state, name)


def interrupted_at_the_end(state, victim, action, *args):
    """The victim has passed the last round of the fetch, so the other rank cannot know."""
    gather = Registry.gather

    def gather_and_interrupt(*args, **kwargs):
        manifest = gather(*args, **kwargs)
        if state.rank == victim:
            signal.raise_signal(signal.SIGINT)
        return manifest

    with patch.object(Registry, "gather", gather_and_interrupt):
        return action(state, *args)


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_as_a_fetch_ends(pair, metas, victim):
    raised = pair.errors(interrupted_at_the_end, victim, fetch, "a", metas)
    assert (type(raised[victim]), raised[1 - victim]) == (KeyboardInterrupt, None)
    for error in pair.errors(gather, "a"):
        assert isinstance(error, DisagreementError)
        assert f"on rank {victim} is gone" in str(error)
    assert all("has not been gathered" in str(error) for error in pair.errors(update, "a"))

    pair.each(lambda state: state.ps.unregister_checkpoint("a"))
    pair.each(fetch, "a", metas)
    assert pair.each(update, "a") == [WHOLE] * 2


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_as_the_fetch_of_loaded_metas_ends(pair, metas, victim):
    raised = pair.errors(interrupted_at_the_end, victim, update_from_metas, "a", metas)
    assert isinstance(raised[victim], KeyboardInterrupt)
    assert "KeyboardInterrupt" in str(raised[1 - victim])
    assert all(isinstance(error, DisagreementError) for error in pair.errors(gather, LOADED))
    assert pair.each(update, "a") == [WHOLE] * 2


def interrupted_after(state, victim, share, action, *args):
    """By a real signal, after a share of the time that the last whole fetch took."""
    original = Fetcher.fetch

    def timed(*args):
        start = time.perf_counter()
        if state.rank == victim:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + share * state.seconds)
        report = original(*args)
        state.seconds = time.perf_counter() - start
        return report

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with patch.object(Fetcher, "fetch", timed):
        try:
            return action(state, *args)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.parametrize("tries", [4, pytest.param(150, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
@pytest.mark.parametrize(("action", "name"), [(fetch, "a"), (update_from_metas, LOADED)], ids=["fetch", "loaded"])
def test_at_random_moments(pair, metas, action, name, tries):
    def forget(state):
        state.ps.gather_metas("nothing")  # Drops loaded metas.
        state.ps.unregister_checkpoint("a")

    choices, struck = random.Random(0), 0
    for _ in range(tries):
        pair.each(interrupted_after, None, None, action, "a", metas)  # Also shows that the job still works.
        pair.each(forget)
        victim = choices.randrange(2)
        raised = pair.errors(interrupted_after, victim, choices.uniform(0, 1.1), action, "a", metas)
        struck += isinstance(raised[victim], KeyboardInterrupt)
        assert raised[1 - victim] is None or "KeyboardInterrupt" in str(raised[1 - victim]), raised
        for step in (update, gather, update):
            for got, error in pair.outcomes(step, name):
                assert isinstance(error, CheckpointEngineError) or (error, got) == (
                    None,
                    WHOLE if step is update else None,
                )
        pair.each(forget)
    assert struck
