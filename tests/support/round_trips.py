"""Register a source on a rank alone, and see it delivered or refused."""

import os

import pytest

from checkpoint_engine import errors
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, model


def round_trip(ps, **source):
    ps.register_checkpoint("a", **source)
    ps.gather_metas("a")
    got = delivered(ps, "a", verify=True)
    ps.unregister_checkpoint("a")
    return got


def assert_refused(ps, phrases, error_type=errors.SourceError, **source):
    ps.register_checkpoint("earlier", named_tensors=model(), use_shared_memory_pool=True)
    ps.gather_metas("earlier")
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(error_type) as raised:
        ps.register_checkpoint("a", **source)
    assert all(phrase in str(raised.value) for phrase in phrases), raised.value
    del raised
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert delivered(ps, "earlier") == fingerprints(model())
    assert round_trip(ps, named_tensors=model(1)) == fingerprints(model(1))
