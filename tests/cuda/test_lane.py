"""A lane after one of its jobs has failed."""

import threading
from concurrent.futures import wait

from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.lane import Lane
from tests.support.actors import WAIT_S


def test_a_failed_job_cancels_the_later_ones_until_the_lane_is_stopped():
    lane, go, ran = Lane(CpuDevice(), "test"), threading.Event(), []

    def fail(stream):
        go.wait(WAIT_S)
        raise ValueError("no")

    failing, queued = lane.submit(fail), lane.submit(ran.append)
    go.set()
    assert isinstance(failing.exception(WAIT_S), ValueError)
    late = lane.submit(ran.append)  # Its submitter may not have seen the failure yet.
    wait([queued, late], WAIT_S)
    assert (queued.cancelled(), late.cancelled(), ran) == (True, True, [])

    assert lane.stop(WAIT_S) == []
    lane.submit(ran.append).result(WAIT_S)
    assert len(ran) == 1
    lane.stop(WAIT_S)
