"""The real model classes and reload code of whichever vLLM release is installed. The script runs it on several."""

import pytest

from checkpoint_engine.engines.vllm import contract
from checkpoint_engine.errors import WorkerError
from tests.support.jobs import bucket_setting
from tests.vllm import models
from tests.vllm.in_process import Worker


@pytest.fixture(params=[models.dense, models.mixture])
def folder(request, tmp_path, monkeypatch):
    for name, value in {**bucket_setting(20_000), "PS_ROUTE": "streamed"}.items():
        monkeypatch.setenv(name, value)
    return request.param(tmp_path)


@pytest.mark.parametrize("traced", [True, False])
def test_updates_equal_a_normal_load(ps, folder, traced, monkeypatch):
    expected, worker = Worker(folder, rank=1, tp=2).weights(), Worker(folder, rank=1, tp=2, load="dummy")
    if not traced:  # In a release newer than any that was tested, all goes whole, through the model's loader.
        monkeypatch.setattr(contract, "NEWEST_TESTED", (0, 2))
    for step in range(2):
        ps.publish(f"b {step}", models.weights(folder, 1), worker.req_func)
        assert expected.items().isdisjoint(worker.weights().items())
        report = ps.publish(f"a {step}", folder, worker.req_func, strict=True)
        assert worker.weights() == expected
    assert report.delivered_bytes / report.total_bytes == pytest.approx(0.5 if traced else 1, abs=0.02)


def test_part_of_a_layer_is_refused(ps, folder):
    worker = Worker(folder)
    before = worker.weights()
    with pytest.raises(WorkerError, match=r"only part of model\.layers\.0\.self_attn\.qkv_proj"):
        ps.publish("b", {n: t for n, t in models.weights(folder, 1).items() if "k_proj" not in n}, worker.req_func)
    assert worker.weights() == before
