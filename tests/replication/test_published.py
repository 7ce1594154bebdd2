"""A worker with no session reads a running job's checkpoint from its metas."""

import pytest

from checkpoint_engine import ParameterServer, Piece, errors
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.transports.choosing import Published
from tests.replication.steps import leases, loaded, metas_of, offer, opened
from tests.support.actors import wait_until
from tests.support.jobs import Job
from tests.support.tensors import fingerprints, model, noise


def test_slices_of_shards_are_loaded_as_often_as_asked(actors):
    job, full, columns = Job(actors, 2, workers=[None] * 2), noise((512, 256)), (slice(None), slice(64, 128))

    def give(state):
        low = 256 * state.rank
        offer(state.ps, "a", {"w": Piece(full[low : low + 256], (low, 0), full.shape), "empty": full[:0]})

    job.each(give)
    with opened(metas_of(job)) as published:
        assert loaded(published, {"w": columns}) == fingerprints({"w": full[columns]})
        assert loaded(published) == fingerprints({"w": full, "empty": full[:0]})


def test_the_version_outlasts_its_name_and_its_leases_time_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("PS_LEASE_SECONDS", "1")
    with ParameterServer(device="cpu") as source:
        metas = offer(source, "a", model())
        with opened(metas) as published:
            abandoned = Published(Metas.parse(metas), CpuDevice(), published._waiter)
            abandoned._closed.set()  # Its lease is the younger one, and is not renewed.
            source.unregister_checkpoint("a")
            wait_until(lambda: leases(source) < 2)
            assert loaded(published) == fingerprints(model())
            abandoned.close()
        wait_until(lambda: not leases(source))
        with pytest.raises(errors.ProtocolError, match="stale"):
            opened(metas)
