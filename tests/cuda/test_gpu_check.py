"""scripts/gpu_check.sh, with a stand-in for python."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"


@pytest.mark.parametrize(
    ("behaviour", "verdicts", "status"),
    [
        ("", ["passed"] * 4, 0),
        ("*test_assumptions*) exit 1;; *test_faults*) exit 124;;", ["FAILED", "passed", "TIMED OUT", "passed"], 1),
        ("*bench*) echo 0.5 MISSED;;", ["passed"] * 3 + ["MISSED A TARGET"], 1),
    ],
)
def test_every_part_runs_and_is_summed_up(tmp_path, behaviour, verdicts, status):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$*" in {behaviour} *) ;; esac\n')
    python.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": str(tmp_path / "logs")}
    result = subprocess.run([SCRIPT], env=env, capture_output=True, text=True, timeout=120)
    lines = result.stdout.split("== summary\n")[1].splitlines()[:4]
    assert [line.split(" s  ")[1] for line in lines] == verdicts
    assert result.returncode == status
    assert (tmp_path / "logs/benchmark.log").exists()
