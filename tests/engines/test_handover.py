"""An update whose buckets are asked for one by one."""

import weakref

import pytest

from checkpoint_engine import errors, update_weights_from_ipc
from checkpoint_engine.base.threads import Background
from checkpoint_engine.loaders.handover import Handover
from tests.support.tensors import fingerprints, model


def publish(ps, run, **options):
    ps.publish("a", model(), lambda paths: update_weights_from_ipc(None, paths[0][1], run=run), keep=0, **options)


def watched(ps, **options):
    """A handover, and a function that waits for its update and returns the error."""
    updates = []

    def update(run):
        updates.append(Background("update", lambda: publish(ps, run, **options)).future)
        updates[0].result()

    return Handover(update), lambda: updates[0].exception(30)


def test_tensors_may_be_kept(ps, route):
    handover = Handover(lambda run: publish(ps, run))
    buckets = [list(bucket) for bucket in iter(handover.take, None)]
    assert len(buckets) > 3
    assert fingerprints(pair for bucket in buckets for pair in bucket) == fingerprints(model())


def test_a_bucket_is_let_go_before_the_next_is_copied():
    def update(run):
        run(list(model(0).items()))
        alive.append(first() is not None)

    alive, handover = [], Handover(update)
    bucket = handover.take()
    first = weakref.ref(bucket[0][1])
    assert (handover.take(), alive) == (None, [False])


def test_an_early_close_fails_the_update(ps):
    handover, error = watched(ps)
    handover.take()
    handover.close()
    assert "stopped taking weights" in str(error())
    assert error().workers == {0: "partly written"}
    publish(ps, lambda weights: None)


@pytest.mark.slow
def test_a_taker_that_stalls_times_out_and_is_told(ps):
    handover, error = watched(ps, timeout=0.5)
    handover.take()
    assert isinstance(error(), errors.PeerTimeoutError)
    with pytest.raises(errors.PeerTimeoutError):
        list(iter(handover.take, None))


def test_an_error_before_the_first_bucket_is_raised(ps):
    with pytest.raises(errors.MismatchError, match="absent"):
        Handover(lambda run: publish(ps, run, only=["absent"])).take()
