import os
from contextlib import closing

import pytest
from torch.distributed.device_mesh import init_device_mesh

from tests.support.actors import Actors
from tests.support.jobs import Job, bucket_setting


def _make_meshes(state):
    state.ps.init_process_group()
    state.meshes = {1: init_device_mesh("cpu", (4,)), 2: init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))}


@pytest.fixture(scope="package")
def _four():
    with closing(Actors()) as actors:
        job = Job(actors, 4, env=bucket_setting(3000))
        job.each(_make_meshes)
        yield job


@pytest.fixture
def four(_four, route):
    """Four ranks with a default group, and a 1-D and a 2-D mesh over it."""
    _four.each(lambda state: os.environ.update(PS_ROUTE=route))
    yield _four
    _four.each(
        lambda state: [state.ps.unregister_checkpoint(name) for name in list(state.ps._runtime.registry.entries)]
    )
