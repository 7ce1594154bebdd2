from contextlib import closing

import pytest

from tests.support.actors import Actors
from tests.support.jobs import Job, bucket_setting


@pytest.fixture(scope="package")
def two():
    """Two ranks with a default group."""
    with closing(Actors()) as actors:
        job = Job(actors, 2, env=bucket_setting(100_000), workers=[None] * 2)
        job.each(lambda state: state.ps.init_process_group())
        yield job
