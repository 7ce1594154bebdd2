"""`Report.metrics`: the figures that a training run logs."""

import re
from pathlib import Path

import checkpoint_engine
from checkpoint_engine import VllmEngine
from checkpoint_engine.update.report import Report
from tests.support.tensors import model

A = model(1)
NBYTES = sum(tensor.nbytes for tensor in A.values())


def test_every_report_has_the_same_keys_and_its_own_figures(ps, vllm):
    engine = VllmEngine(vllm(workers=2).url)
    reports = [ps.publish("a", A, engine), ps.publish_async("b", A, engine).result(), ps.publish("c", A, [])]
    for report, workers in zip(reports, [2, 2, 0], strict=True):
        metrics = {key.removeprefix("checkpoint_engine/"): value for key, value in report.metrics().items()}
        assert list(report.metrics()) == list(reports[0].metrics())
        assert {type(value) for value in metrics.values()} == {float}
        assert (metrics["seconds"], metrics["pause_seconds"]) == (report.seconds, report.pause_seconds)
        assert (metrics["total_bytes"], metrics["delivered_bytes"]) == (NBYTES, workers * NBYTES)
        assert (metrics["workers"], metrics["skipped_engines"], metrics["stage_seconds/fetch"]) == (workers, 0, 0)
        assert {stage: metrics[f"stage_seconds/{stage}"] for stage in report.stages} == report.stages


def test_every_stage_that_is_timed_has_a_key():
    source = "".join(path.read_text() for path in Path(checkpoint_engine.__file__).parent.glob("publishing/*.py"))
    timed = {f"checkpoint_engine/stage_seconds/{stage}" for stage in re.findall(r'\.lap\("(\w+)"', source)}
    assert "checkpoint_engine/stage_seconds/scales" in timed
    assert timed <= Report("a", "1", "none", 0, 0).metrics().keys()
