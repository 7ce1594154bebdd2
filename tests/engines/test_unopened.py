"""SGLang is paused before its workers can be asked anything. Until they answer, the trainer must assume nothing."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from checkpoint_engine import ParameterServer, errors
from tests.engines.support import at, client_of, state_of
from tests.engines.test_holdings import BEHIND, FILES, A, B, C
from tests.engines.test_many_ranks import publish, whole
from tests.support.jobs import Job
from tests.support.tensors import fingerprints


def interrupted_by(action, tensors):
    """A source that runs `action` while it is read, which is after the engines have been examined."""
    yield from tensors.items()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(action).result()


def test_a_restart_before_the_pause_does_not_get_the_old_version_back(ps, sglang):
    engine, fresh = client_of(server := sglang(files=FILES)), []
    ps.publish("a", A, engine, version="1")

    def restart():
        server.close()
        fresh.append(sglang(files=FILES, port=urlsplit(server.url).port))

    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("b", interrupted_by(restart, B), engine, only=["w0"])
    assert state_of(fresh[0]) == (fingerprints(FILES), "default", False)


@pytest.mark.parametrize("only", [None, ["w0"]])
def test_an_update_that_was_overtaken_changes_nothing(ps, sglang, only):
    engine = client_of(server := sglang())
    ps.publish("a", A, engine, version="10")
    with ParameterServer(device="cpu") as rival, pytest.raises(errors.UsageError, match="another trainer has updated"):
        source = interrupted_by(lambda: rival.publish("c", C, engine, version="50"), B)
        ps.publish("b", source, engine, only=only, version="11")
    assert state_of(server) == (fingerprints(C), "50", False)


def test_a_pause_that_another_trainer_has_ended_is_made_again(ps, sglang):
    engine = client_of(server := sglang())
    ps.publish("a", A, engine, version="1")
    with ParameterServer(device="cpu") as rival:
        rival.publish("c", C, engine, version="2")

    def resume_once(body):
        del server.before["update_weights_from_ipc"]
        server.paused = False

    server.before["update_weights_from_ipc"] = resume_once
    ps.publish("b", B, engine, version="3")
    assert (state_of(server), server.written_while_serving) == ((fingerprints(B), "3", False), False)


def test_an_engine_that_was_torn_meanwhile_is_not_resumed_after_a_failed_pause(ps, sglang):
    engine = client_of(server := sglang())
    ps.publish("a", A, engine, version="1")

    def tear():
        server.fail_once_on("w5")
        with ParameterServer(device="cpu") as rival, pytest.raises(errors.WorkerError, match="stays paused"):
            rival.publish("c", C, engine)
        server.before["pause_generation"] = lambda body: (500, {})

    with pytest.raises(errors.RemoteError, match=r"stays paused.*failed halfway"):
        ps.publish("b", interrupted_by(tear, B), engine)
    assert state_of(server)[1:] == ("incomplete", True)


def test_an_engine_whose_workers_find_no_address_serves_again(ps, sglang):
    server = sglang(first_device=3, files=FILES)
    with pytest.raises(errors.RemoteError, match="is unchanged, and serves"):
        ps.publish("a", A, client_of(server))
    assert state_of(server) == (fingerprints(FILES), "default", False)


def test_a_rival_at_one_engine_leaves_no_other_paused(ps, actors, sglang):
    job, contested, bystander = Job(actors, 2, workers=[None] * 2), sglang(), sglang(first_device=1)
    engines, raised = [[client_of(contested), client_of(bystander)]] * 2, []
    job.each(publish, 1, engines, version="1")
    at(contested, "label", lambda: raised.extend(job.errors(publish, 2, engines)))
    ps.publish("a", A, client_of(contested), version="a")
    assert all("is left to the other trainer" in str(error) for error in raised) and len(raised) == 2
    assert state_of(bystander) == (whole(1, 2), "1", False)
    assert (state_of(contested)[1:], contested.written_while_serving) == (("a", False), False)
