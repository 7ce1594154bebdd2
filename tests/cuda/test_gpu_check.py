"""scripts/gpu_check.sh, with a stand-in for python."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.sh"


@pytest.mark.parametrize(
    ("behaviour", "verdicts", "status"),
    [
        ("", ["passed"] * 5, 0),
        (
            "*test_assumptions*) exit 1;; *test_faults*) exit 124;;",
            ["FAILED", "passed", "passed", "passed", "TIMED OUT"],
            1,
        ),
        ("*bench*) echo 0.5 MISSED;;", ["passed", "MISSED A TARGET", "passed", "passed", "passed"], 1),
    ],
)
def test_every_part_runs_and_is_summed_up(tmp_path, behaviour, verdicts, status):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$*" in {behaviour} *) ;; esac\n')
    python.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": str(tmp_path / "logs")}
    result = subprocess.run([SCRIPT], env=env, capture_output=True, text=True, timeout=120)
    lines = result.stdout.split("== summary\n")[1].splitlines()[:5]
    assert [line.split(" s  ")[1] for line in lines] == verdicts
    assert result.returncode == status
    assert (tmp_path / "logs/benchmark.log").exists()


def test_a_part_that_runs_out_of_time_is_interrupted_and_keeps_its_output(tmp_path):
    stuck = (
        "import signal\ntry: print('a row', flush=True); signal.pause()\nexcept KeyboardInterrupt: print('last words')"
    )
    (tmp_path / "stuck.py").write_text(stuck)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$*" in *bench*) exec {sys.executable} {tmp_path}/stuck.py;; esac\n')
    python.chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": str(tmp_path / "logs")}
    with subprocess.Popen([SCRIPT], env=env, stdout=subprocess.PIPE, text=True) as check:
        assert "a row\n" in check.stdout  # It comes while the part still runs.
        children = Path(f"/proc/{check.pid}/task/{check.pid}/children").read_text().split()
        (limit,) = (pid for pid in children if Path(f"/proc/{pid}/comm").read_text() == "timeout\n")
        os.kill(int(limit), signal.SIGALRM)  # As when its time is up.
        rest = check.stdout.read()
    assert rest.startswith("last words\n")
    assert "TIMED OUT" in rest.split("== summary")[1]


@pytest.mark.parametrize(("arguments", "setting"), [(["--offline"], {}), ([], {"PIP_NO_INDEX": "1"})])
def test_told_not_to_download_it_names_what_is_lacking_and_stops(tmp_path, arguments, setting):
    (tmp_path / "torch.py").write_text("class cuda:\n    is_available = lambda: True\n")
    for name in ("cupy", "xxhash"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('absent')\n")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/venv.sh").write_text("touch installing; exit 1\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, **setting, "PATH": path, "PYTHONPATH": str(tmp_path), "OUT": str(tmp_path / "logs")}
    command = [shutil.copy(SCRIPT, tmp_path / "scripts"), *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "lacks:\n  cupy (absent)\n  xxhash (absent)\nStopping" in result.stderr
    assert not (tmp_path / "installing").exists()
