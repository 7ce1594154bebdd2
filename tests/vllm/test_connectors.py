"""What is concluded from the real classes of vLLM's connectors."""

import os
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.engines.vllm.connectors import connectors_of
from checkpoint_engine.errors import RemoteError
from tests.support.jobs import Job
from tests.vllm import kernels, models
from tests.vllm.objects import start_llm
from tests.vllm.servers import ENV


def connector(name, **options):
    """It is not initialised, since most need a store or a GPU."""
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    config = KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=options)
    made = object.__new__(KVConnectorFactory.get_connector_class(config))
    made._kv_transfer_config = config
    return made


@pytest.fixture
def judged(monkeypatch):
    """A function that gives, for each member of a worker's connector, whether it goes stale and is shared."""
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    kernels.install()
    from vllm.distributed.kv_transfer import kv_transfer_state

    def judged(made):
        monkeypatch.setattr(kv_transfer_state, "_KV_CONNECTOR_AGENT", made)
        return [(found.goes_stale, found.is_shared) for found in connectors_of(SimpleNamespace())]

    return judged


@pytest.mark.parametrize(
    ("name", "options", "stale", "shared"),
    [
        ("ExampleConnector", {}, True, True),
        ("LMCacheConnectorV1", {}, True, True),
        ("OffloadingConnector", {}, False, False),
        ("OffloadingConnector", {"spec_name": "TieringOffloadingSpec"}, False, False),
        (
            "OffloadingConnector",
            {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs"}]},
            True,
            True,
        ),
        ("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}, True, True),
        ("SimpleCPUOffloadConnector", {}, False, False),
        ("MooncakeStoreConnector", {}, False, True),
        ("MooncakeConnector", {}, False, True),
        ("NixlConnector", {}, False, True),
        ("DecodeBenchConnector", {}, False, False),
    ],
)
def test_each_connector_is_judged_by_what_it_keeps(judged, name, options, stale, shared):
    assert judged(connector(name, **options)) == [(stale, shared)]


def test_members_and_subclasses_are_judged_each_for_itself(judged):
    combined, example = connector("MultiConnector"), connector("ExampleConnector")
    resetting = object.__new__(type("Resetting", (type(example),), {"reset_cache": lambda self: True}))
    combined._connectors = [connector("NixlConnector"), example, resetting]
    assert judged(combined) == [(False, True), (True, True), (False, True)]
    assert judged(None) == []


def test_an_encoders_connector_is_trusted_only_where_vllm_calls_its_reset(judged, monkeypatch):
    from vllm.distributed.ec_transfer import ec_transfer_state
    from vllm.distributed.ec_transfer.ec_connector.example_connector import ECExampleConnector

    resetting = type("Resetting", (ECExampleConnector,), {"reset": lambda self: None})
    for kind, stale in [(ECExampleConnector, True), (resetting, kernels.release() == 32)]:
        monkeypatch.setattr(ec_transfer_state, "_EC_CONNECTOR_AGENT", object.__new__(kind))
        assert judged(None) == [(stale, True)]


def test_an_engine_that_would_answer_from_the_old_weights_cache_is_refused(actors, tmp_path):
    def refused(state):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        store = {"shared_storage_path": str(tmp_path / "store")}
        config = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": store}
        start_llm(state, tmp_path, kv_transfer_config=config, distributed_executor_backend="uni")
        with pytest.raises(RemoteError, match="connector ExampleConnector cannot be reset"):
            state.ps.publish("a", tmp_path, VllmEngine(state.llm))
        assert not state.llm.llm_engine.is_sleeping()

    models.dense(tmp_path)
    Job(actors, 1, workers=[None]).each(refused)
