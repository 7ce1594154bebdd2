import gc
import os
import signal
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import hypothesis
import pytest
import torch

from checkpoint_engine import ParameterServer
from tests.support.actors import Actors
from tests.support.jobs import Job

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

# These helpers have assertions, whose values pytest shows only if it is told of the modules.
pytest.register_assert_rewrite(
    "tests.sglang.quantised", "tests.support.round_trips", "tests.support.scenarios", "tests.vllm.support"
)

for variable in [name for name in os.environ if name.startswith("PS_")]:
    del os.environ[variable]

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, which a worker runs after each failed update."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def actors():
    with closing(Actors()) as actors:
        yield actors


@pytest.fixture
def job(actors):
    """Call it with the number of ranks."""
    return partial(Job, actors)


@pytest.fixture(params=["direct", "streamed"])
def route(request, monkeypatch):
    monkeypatch.setenv("PS_ROUTE", request.param)
    return request.param


@pytest.fixture
def ps():
    """A rank alone, in the test's own process."""
    with ParameterServer(device="cpu", timeout=60) as server:
        yield server


@pytest.fixture
def shm():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
