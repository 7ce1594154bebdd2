import pytest

from checkpoint_engine import ParameterServer


@pytest.fixture(autouse=True)
def never_mooncake_by_itself(monkeypatch):
    """It listens on every interface, so only tests that have made a network namespace may start it."""
    monkeypatch.setenv("PS_TRANSPORT", "zmq")


@pytest.fixture
def source():
    """A second job, in the test's own process."""
    with ParameterServer(device="cpu", timeout=60) as server:
        yield server
