from contextlib import ExitStack, closing

import pytest

from tests.support.actors import Actors
from tests.support.jobs import Job, bucket_setting
from tests.support.stand_ins import Sglang, Vllm


def _starter(kind):
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(kind(*args, **options)))


@pytest.fixture
def vllm():
    """Call it to start a stand-in."""
    yield from _starter(Vllm)


@pytest.fixture
def sglang():
    yield from _starter(Sglang)


@pytest.fixture(scope="module")
def four():
    with closing(Actors()) as actors:
        yield Job(actors, 4, env=bucket_setting(10_000), workers=[None] * 4)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a failure comes in the middle of an update."""
    for name, value in bucket_setting(10_000).items():
        monkeypatch.setenv(name, value)
