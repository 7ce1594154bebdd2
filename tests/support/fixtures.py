"""Fixtures that the `conftest.py` of more than one folder imports."""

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


@pytest.fixture(scope="package")
def two():
    """Two ranks with a default group."""
    with closing(Actors()) as actors:
        job = Job(actors, 2, env=bucket_setting(100_000), workers=[None] * 2)
        job.each(lambda state: state.ps.init_process_group())
        yield job
