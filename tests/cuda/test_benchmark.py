"""The GPU benchmark runs, small. Over the stub its times mean nothing."""

import json
import subprocess
import sys

import pytest

from tests import cuda_stub


@pytest.mark.gpu
@cuda_stub.required
def test_the_gpu_benchmark_delivers_every_way_and_keeps_the_ring_in_its_budget():
    command = ["-m", "checkpoint_engine", "bench", "--suite", "gpu", "--scale", "0.001", "--repeats", "1", "--json"]
    rows = json.loads(subprocess.check_output([sys.executable, *command], timeout=200))["rows"]
    names = [row["name"].strip() for row in rows]
    targets = {row["name"].split(",")[0]: row for row in rows if row["target"]}
    experts = {"publish of 384 experts' tensors", "publish of 384 experts' tensors in FP8"}
    assert targets.keys() == {"publish with keep=0", "update from the host", "GPU memory of the ring", *experts}
    assert [sum(words in name for name in names) for words in ("remote worker", "publish_async", "strided")] == [
        2,
        2,
        1,
    ]
    assert all(row["value"] > 0 and row["baseline_value"] > 0 for row in targets.values())
    assert targets["GPU memory of the ring"]["met"]
    assert [names.count(stage) for stage in ("copy_in", "load", "snapshot")] == [3, 3, 1]
    assert [sum(words in name for name in names) for words in ("buckets of", "verify=True", "first pin")] == [8, 2, 1]
