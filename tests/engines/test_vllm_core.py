"""The plug-in's pause, on stand-ins for states of vLLM's engine core that a real one reaches only by chance."""

from enum import Enum
from types import SimpleNamespace
from unittest.mock import Mock

from checkpoint_engine.engines.vllm import core as plugin
from checkpoint_engine.engines.vllm.contract import DISPATCHER, PAUSE
from checkpoint_engine.engines.vllm.releases.scheduling import Drain

State = Enum("State", "PAUSED_NEW WAITING WAITING_FOR_REMOTE_KVS")


def core_with_plugin(monkeypatch):
    monkeypatch.setattr(plugin, "optional", lambda module, name: object)

    class Core(Mock):
        def collective_rpc(self, *args):
            return []

    plugin.install(Core)
    core = Core(scheduler=Mock(requests={}), model_executor=Mock(is_sleeping=False), resume_scheduler=Mock())
    core.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=2))
    return core


def test_a_core_that_serves_is_not_resumed_once_an_update_has_opened(monkeypatch):
    core = core_with_plugin(monkeypatch)
    resume, core.is_scheduler_paused = core.resume_scheduler, Mock(return_value=False)
    core.collective_rpc(DISPATCHER, args=("update_weights_from_ipc", {}))
    core.resume_scheduler()
    assert resume.call_count == 0
    core.is_scheduler_paused.return_value = True
    core.resume_scheduler()
    assert resume.call_count == 1


def test_the_trainer_is_told_why_blocks_in_use_fail_a_pause(monkeypatch):
    core = core_with_plugin(monkeypatch)
    core.pause_scheduler = Mock(return_value=None)
    core.reset_prefix_cache = Mock(side_effect=RuntimeError("blocks are in use"))
    (result,) = core.collective_rpc(DISPATCHER, args=(PAUSE, "keep"))
    assert result["error"].endswith("pass pause='wait' (blocks are in use)")


def test_a_request_that_nixl_handed_over_in_the_pause_is_prefilled_again(monkeypatch):
    core = core_with_plugin(monkeypatch)
    core.pause_scheduler = Mock(return_value=None)
    core.collective_rpc(DISPATCHER, args=(PAUSE, "keep"))
    nixl, other = {"remote_request_id": "r"}, {"transfer_id": "t"}
    requests = [
        Mock(kv_transfer_params={"do_remote_prefill": True, **transfer}, mm_features=images)
        for transfer, images in [(nixl, []), (nixl, [Mock(is_metadata_only=True)]), (other, [])]
    ]
    core.scheduler.requests = dict(enumerate([*requests, Mock(kv_transfer_params=None)]))
    core.resume_scheduler()
    assert [request.kv_transfer_params["do_remote_prefill"] for request in requests] == [False, True, True]


def test_a_drain_waits_for_a_request_whose_cache_is_loading_and_for_no_new_one():
    new, loading = (
        Mock(status=status, num_preemptions=0, num_computed_tokens=0, is_finished=lambda: False)
        for status in (State.WAITING, State.WAITING_FOR_REMOTE_KVS)
    )
    scheduler = Mock(requests={"new": new, "loading": loading}, pause_state=State.PAUSED_NEW)
    scheduler.get_num_unfinished_requests.return_value = 0
    Drain(scheduler).is_active = True
    assert scheduler.get_num_unfinished_requests() == 1
