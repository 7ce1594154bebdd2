"""What a newcomer is told after a mistake, and the slips that are simply accepted."""

import pytest
import torch

from checkpoint_engine import CheckpointEngineError, SglangEngine, VllmEngine, model_tensors
from checkpoint_engine.engines.failures import log_failure
from checkpoint_engine.errors import UsageError, WorkerError
from tests.support.jobs import delivered
from tests.support.stand_ins import client_of
from tests.support.tensors import fingerprints, model

A = model(1)


def refusal(ps, engine):
    with pytest.raises(CheckpointEngineError) as caught:
        ps.publish("a", A, engine)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


def test_an_engine_that_refuses_is_explained_in_one_line(ps, vllm, sglang):
    asleep = sglang()
    asleep.described["asleep"] = True
    assert refusal(ps, client_of(asleep)).endswith("resume that first, or pass wake=True")
    assert "If it is SGLang, use SglangEngine" in refusal(ps, VllmEngine(asleep.url))
    assert "pass the root of a vLLM server" in refusal(ps, VllmEngine(vllm().url + "/v1/completions"))
    assert "set VLLM_API_KEY" in refusal(ps, client_of(vllm(token="sesame")))
    with pytest.raises(UsageError, match="headers must be a dict") as caught:
        SglangEngine(asleep.url, headers="sesame")
    assert "sesame" not in str(caught.value)


def test_an_unexpected_error_in_a_worker_keeps_its_traceback(ps, vllm):
    server = vllm()
    server.fail_once_on("w5")
    with pytest.raises(WorkerError, match=r"(?s)Traceback.*in on_bucket.*ValueError: cannot load w5"):
        ps.publish("a", A, client_of(server))


def test_a_worker_returns_a_traceback_only_for_an_unexpected_error(caplog):
    texts = []
    for error in UsageError("wake it first"), KeyError("w3"):
        try:
            raise error
        except Exception as caught:
            texts.append(log_failure(caught))
    assert texts[0] == "UsageError: wake it first"
    assert texts[1].startswith("Traceback")
    assert caplog.text.count("Traceback") == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["/v1", "/v1/"])
def test_the_url_of_openais_client_works(ps, vllm, sglang, ending):
    for kind, server in (VllmEngine, vllm()), (SglangEngine, sglang()):
        ps.publish(kind.__name__, A, kind(server.url + ending))
        assert server.served == [[fingerprints(A)]]
    assert repr(VllmEngine("http://v1")) == "VllmEngine('http://v1')"


def test_a_module_is_registered_as_engines_get_it(ps, vllm):
    layer, server = torch.nn.Linear(3, 2), vllm()
    layer.register_buffer("floor", torch.tensor([0.5, 1.5, -torch.inf]))
    wrapped, expected = torch.nn.DataParallel(layer), fingerprints(layer.state_dict())
    ps.publish("published", wrapped, client_of(server))
    sources = {"files": wrapped, "named_tensors": wrapped}
    for name, source in sources.items():
        ps.register_checkpoint(name, **{name: source})
    with torch.no_grad():
        layer.weight.zero_()
    for name in sources:
        ps.gather_metas(name)
        assert delivered(ps, name) == expected == server.weights[0]


@pytest.mark.parametrize("source", [torch.nn.Module.state_dict, model_tensors])
def test_tensors_may_stand_in_the_place_of_files(ps, source):
    ps.register_checkpoint("a", source(layer := torch.nn.Linear(3, 2)))
    ps.gather_metas("a")
    assert delivered(ps, "a") == fingerprints(layer.state_dict())
