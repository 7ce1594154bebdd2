from contextlib import closing

import pytest

from checkpoint_engine import ParameterServer
from tests.support.actors import Actors
from tests.support.fixtures import sglang, vllm  # noqa: F401
from tests.support.jobs import Job, bucket_setting


@pytest.fixture(scope="module")
def four():
    with closing(Actors()) as actors:
        yield Job(actors, 4, env=bucket_setting(10_000), workers=[None] * 4)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a failure comes in the middle of an update."""
    for name, value in bucket_setting(10_000).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metas.json"


@pytest.fixture
def trainer(path):
    with ParameterServer(device="cpu", timeout=60, metas_file=path) as server:
        yield server
