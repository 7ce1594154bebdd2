"""An update depends on what an engine's workers hold, whatever its trainer remembers."""

import re
import signal
from contextlib import nullcontext
from urllib.parse import urlsplit

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.ps import runtime_of
from tests.engines.support import BEHIND, close_for_good, patched, publish, state_of, whole
from tests.support.stand_ins import VllmProcess, client_of
from tests.support.tensors import fingerprints, model

FILES, A, B, C = (model(seed) for seed in range(4))


@pytest.fixture(params=["paired", "remote", "sglang"])
def start(request, vllm, sglang):
    """Call it to start an engine on `FILES`, or with an engine to restart that."""
    kind, workers = (sglang, 1) if request.param == "sglang" else (vllm, 1 + (request.param == "remote"))

    def start(old=None):
        if old:
            old.close()
        return kind(workers, files=FILES, port=urlsplit(old.url).port if old else 0)

    return start


def test_a_restarted_engine_is_refused_a_part_until_it_has_had_the_whole(ps, start):
    engine = client_of(server := start())
    ps.publish("a", A, engine)
    server = start(server)
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("b", B, engine, only=["w0"])
    assert state_of(server) == (fingerprints(FILES), "default", False)
    ps.update("a", engine)
    ps.publish("b", B, engine, only=["w0"], version="2")
    assert state_of(server) == (patched(A, B, "w0"), "2", False)


def test_a_part_applies_over_an_engines_own_files_after_a_restart_too(ps, start):
    engine = client_of(server := start())
    ps.publish("a", A, engine, only=["w0", "w1"])
    server = start(server)
    ps.publish("b", B, engine, only=["w1", "w0"], version="2")
    assert state_of(server) == (patched(FILES, B, "w0", "w1"), "2", False)
    server = start(server)
    with pytest.raises(errors.UsageError, match=BEHIND):  # The restart has lost "w1".
        ps.publish("c", C, engine, only=["w0"])


def test_a_part_is_refused_after_another_jobs_update(ps, start):
    engine = client_of(server := start())
    ps.publish("a", A, engine)
    with ParameterServer(device="cpu") as other:
        other.publish("c", C, engine, version="other")
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("b", B, engine, only=["w0"])
    assert state_of(server) == (fingerprints(C), "other", False)


def test_a_trainer_of_adapters_alone_notices_a_change_of_the_base(ps, vllm):
    engine, adapter = client_of(server := vllm(files=FILES)), {"lora:p:l.lora_A.weight": A["w0"]}
    server.before["v1/models"] = lambda body: (200, {"data": [{"id": "p", "parent": "base"}]})
    ps.publish("1", adapter, engine, version="1")
    with ParameterServer(device="cpu") as other:
        other.publish("c", C, engine, version="other")
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("2", adapter, engine)
    assert state_of(server)[1:] == ("other", False)


def test_a_part_is_refused_for_an_engine_that_was_left_off_the_list(ps, vllm):
    engines = [client_of(dropped := vllm(2)), client_of(kept := vllm(2))]
    ps.publish("a", A, engines, version="1")
    ps.publish("b", B, engines[1], version="2")
    with pytest.raises(errors.UsageError, match=re.escape(f"{engines[0]!r}: the engine {BEHIND}")):
        ps.publish("c", C, engines, only=["w0"])
    assert state_of(dropped) == (fingerprints(A), "1", False)
    ps.update("b", engines[0])
    ps.publish("c", C, engines, only=["w0"], rolling=1)
    assert dropped.weights[0] == kept.weights[0] == patched(B, C, "w0")


def test_a_part_is_refused_for_an_engine_that_came_back_at_another_address(ps, vllm):
    ps.publish("a", A, client_of(gone := vllm(files=FILES)))
    ps.publish("b", B, client_of(other := vllm(files=FILES)), only=["w0"])  # It stands in for no engine.
    assert other.weights[0] == patched(FILES, B, "w0")
    successor = vllm(files=FILES)
    close_for_good(ps, gone)
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("c", C, client_of(successor), only=["w0"])
    assert state_of(successor) == (fingerprints(FILES), "default", False)


@pytest.mark.parametrize("how", ["publish", "publish_async"])
def test_a_part_is_refused_after_a_version_that_failed_before_it_came_to_the_engine(ps, vllm, how, monkeypatch):
    engine = client_of(server := vllm())
    ps.publish_async("a", A, engine, version="1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runtime_of(ps).registry, "place", lambda *_: signal.raise_signal(signal.SIGINT))
        getattr(ps, how)("b", B, engine)
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("c", C, engine, only=["w0"])
    assert state_of(server) == (fingerprints(A), "1", False)
    ps.publish("b", B, engine)
    ps.publish("c", C, engine, only=["w0"])
    assert server.weights[0] == patched(B, C, "w0")


@pytest.mark.parametrize(("error", "is_missed"), [(MemoryError, True), (errors.MismatchError, False)])
def test_a_workers_error_before_any_write_is_a_missed_version_unless_it_is_a_refusal(ps, vllm, error, is_missed):
    class Failing:
        def __getitem__(self, worker):
            raise error("no")

    engine = client_of(server := vllm())
    ps.publish("a", A, engine)
    server.wants = Failing()
    with pytest.raises(errors.WorkerError):
        ps.publish("b", B, engine)
    server.wants = [None]
    with pytest.raises(errors.UsageError, match=BEHIND) if is_missed else nullcontext():
        ps.publish("c", C, engine, only=["w0"])
    assert server.weights[0] == patched(A, C, *["w0"] * (not is_missed))


def test_a_refusal_leaves_the_version_that_an_engine_got_while_another_was_awaited(ps, vllm):
    engines = [client_of(server := vllm(2)), client_of(late := vllm(2))]

    def come_up_after_another_jobs_update(body):
        if "weight_info" not in server.routes:
            return 503, {}
        del late.before["health"]
        with ParameterServer(device="cpu") as other:
            other.publish("c", C, engines[0], version="other")
        return None

    late.before["health"] = come_up_after_another_jobs_update
    server.before["pause"] = lambda body: server.version == "other" and (400, {})
    with pytest.raises(errors.RemoteError, match="is unchanged, and serves"):
        ps.publish("a", A, engines)
    assert state_of(server) == (fingerprints(C), "other", False)


@pytest.mark.slow
def test_a_part_is_refused_after_a_version_that_failed_in_the_background(ps, start):
    engine = client_of(server := start())
    ps.publish("a", A, engine, version="1")
    server.fail_once_on("w5")
    failed, part = ps.publish_async("b", B, engine), ps.publish_async("c", C, engine, only=["w0"])
    assert "was restored to 'a'" in str(failed.exception(60))
    assert BEHIND in str(part.exception(60))
    assert state_of(server) == (fingerprints(A), "1", False)


def test_a_new_trainer_refuses_a_part_to_an_engine_that_it_has_skipped(ps, vllm):
    engines = [client_of(vllm()), client_of(skipped := vllm())]
    with ParameterServer(device="cpu") as earlier:
        earlier.publish("a", A, engines, version="1")
    skipped.before["health"] = lambda body: (503, {})
    assert ps.publish("b", B, engines, skip_after=0).skipped == (repr(engines[1]),)
    del skipped.before["health"]
    with pytest.raises(errors.UsageError, match=BEHIND):
        ps.publish("c", C, engines, only=["w0"])
    assert state_of(skipped) == (fingerprints(A), "1", False)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["restart", "another job"])
def test_a_rollback_restores_only_what_the_engine_held(ps, start, cause):
    engine = client_of(server := start())
    ps.publish("a", A, engine)
    ps.publish("b", B, engine, only=["w0"])
    if cause == "restart":
        server = start(server)
    else:
        with ParameterServer(device="cpu") as other:
            other.publish("c", C, engine)
    server.fail_once_on("w0")
    with pytest.raises(errors.WorkerError, match="stays paused until an update succeeds: it held no earlier version"):
        ps.publish("c", C, engine)
    assert state_of(server)[1:] == ("incomplete", True)


@pytest.mark.slow
def test_a_torn_engine_is_refused_a_partial_dict_from_any_job(ps, start):
    engine = client_of(server := start())
    server.fail_once_on("w7")
    with ParameterServer(device="cpu") as earlier, pytest.raises(errors.WorkerError, match="stays paused"):
        earlier.publish("a", A, engine)
    with pytest.raises(errors.WorkerError, match=r"leaves out .*which a failed update has written"):
        ps.publish("b", {"w0": B["w0"]}, engine)
    with pytest.raises(errors.UsageError, match="failed halfway"):
        ps.publish("b", B, engine, only=["w0"])
    assert (server.version, server.paused, server.served) == ("incomplete", True, [])
    ps.publish("b", B, engine, version="2")
    assert state_of(server) == (fingerprints(B), "2", False)


def test_the_tensors_on_which_an_untraced_loader_failed_must_be_sent_again(ps, vllm):
    engine, layers = client_of(server := vllm()), {f"model.{name}": tensor for name, tensor in A.items()}
    server.fail_once_on("model.w0")
    with pytest.raises(errors.WorkerError, match="stays paused"):
        ps.publish("a", layers, engine)
    with pytest.raises(errors.WorkerError, match=r"leaves out .*model\.w0"):
        ps.publish("b", {name: tensor for name, tensor in layers.items() if name != "model.w0"}, engine)
    assert state_of(server)[1:] == ("incomplete", True)


def test_a_module_that_an_untraced_loader_does_not_know_may_be_dropped(ps, vllm):
    engine, layers = client_of(server := vllm()), {f"model.{name}": tensor for name, tensor in A.items()}
    server.fail_once_on("value_head.weight")
    with pytest.raises(errors.WorkerError, match="stays paused"):
        ps.publish("a", layers | {"value_head.weight": B["w0"]}, engine)
    ps.publish("b", layers, engine, version="2")
    assert state_of(server)[1:] == ("2", False)


@pytest.mark.parametrize("skip_after", [None, 0])
def test_an_engine_that_restarts_between_its_load_and_its_version_is_lost(ps, vllm, skip_after):
    slow, doomed, fresh = vllm(2), vllm(2), []
    engines = [client_of(slow), client_of(doomed)]
    ps.publish("a", A, engines)
    loaded, load = doomed.answered("load"), slow._load

    def restart_the_other(handles):
        outcome = load(handles)
        if slow.paused:
            assert loaded.wait(60)
            doomed.close()
            fresh.append(vllm(2, files=FILES, port=urlsplit(doomed.url).port))
        return outcome

    slow._load = restart_the_other
    if skip_after is None:
        with pytest.raises(errors.PeerDiedError, match="was lost"):
            ps.publish("b", B, engines, version="2")
    else:
        assert ps.publish("b", B, engines, version="2", skip_after=0).skipped == (repr(engines[1]),)
    assert state_of(slow) == (fingerprints(B), "2", False)
    assert state_of(fresh[0]) == (fingerprints(FILES), "default", False)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["pause", "load"])
def test_all_ranks_go_on_without_a_remote_engine_that_only_its_speaker_saw_die(four, actors, vllm, moment):
    paired, doomed = vllm(4), VllmProcess(actors, 5)
    engines = [client_of(paired), client_of(doomed)]
    four.each(publish, 1, [engines] * 4)
    doomed.signal_at({"pause": "pause", "load": "bucket"}[moment], signal.SIGKILL)
    reports = four.each(publish, 2, [engines] * 4, version="2", skip_after=0)
    assert {report.skipped for report in reports} == {(repr(engines[1]),)}
    assert state_of(paired) == (whole(2), "2", False)


def test_a_living_remote_engine_whose_request_fails_is_restored_with_the_others(ps, vllm):
    engines = [client_of(first := vllm(2)), client_of(second := vllm(2))]
    ps.publish("a", A, engines, version="1")
    load, late_errors = second._load, [OSError("no space")]

    def load_and_fail(handles):
        outcome = load(handles)
        return [late_errors.pop()] if second.paused and late_errors else outcome

    second._load = load_and_fail
    with pytest.raises(errors.RemoteError, match="no space"):
        ps.publish("b", B, engines, version="2")
    assert state_of(first) == state_of(second) == (fingerprints(A), "1", False)


def test_a_label_stays_with_its_checkpoint(ps, vllm):
    first, second, joined = vllm(), vllm(), vllm()
    ps.publish("a", A, client_of(first), version="41")
    assert ps.update("a", client_of(second)).version == "41"
    with ParameterServer(device="cpu") as joiner:
        joiner.fetch("copy", ps.get_metas())
        joiner.update("copy", client_of(joined))
    assert state_of(first) == state_of(second) == state_of(joined) == (fingerprints(A), "41", False)


def test_each_of_two_models_can_be_restored(ps, vllm):
    policy, reference = vllm(), vllm()
    ps.publish("reference", FILES, client_of(reference))
    for step in range(4):
        ps.publish(f"policy-{step}", model(step), client_of(policy))
    assert set(runtime_of(ps).registry.published) == {"reference", "policy-2", "policy-3"}
    for server, name, weights in (policy, "policy-3", model(3)), (reference, "reference", FILES):
        server.fail_once_on("w5")
        with pytest.raises(errors.WorkerError, match=f"was restored to '{name}'"):
            ps.publish("bad", model(9), client_of(server))
        assert server.served[-1] == [fingerprints(weights)]


@pytest.mark.slow
def test_the_checkpoints_of_engines_that_have_gone_are_evicted(ps, vllm):
    counts = []
    for step in range(12):
        ps.publish(str(step), model(step), client_of(server := vllm()))
        close_for_good(ps, server)
        counts.append(len(runtime_of(ps).registry.published))
    assert max(counts) <= 3


def test_a_roll_returns_if_only_its_last_engine_is_lost(ps, actors, vllm):
    first, last = vllm(2), VllmProcess(actors, 2)
    last.signal_at("bucket", signal.SIGKILL)
    engines = [client_of(first), client_of(last)]
    assert ps.publish("a", A, engines, version="1", rolling=1, skip_after=0).skipped == (repr(engines[1]),)
    assert state_of(first) == (fingerprints(A), "1", False)
