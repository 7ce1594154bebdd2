"""The tutorial's commands and code, as a reader without a GPU runs them."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.jobs import free_port

ROOT = Path(__file__).parents[2]


def test_the_tutorial_runs_as_written(tmp_path):
    snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free_port(2)))
    *before, last = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    # A reader's paste ends with an empty line, which closes a block at Python's prompt.
    (tmp_path / "pasted").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    commands = [ROOT / "scripts/cpu_shell.sh", "-ec", "".join([*before, "python -i < pasted\n", last])]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PS_TIMEOUT_SECONDS": "60"}
    with open(tmp_path / "output", "w") as file:
        shell = subprocess.Popen(commands, cwd=tmp_path, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        status, output = shell.wait(), (tmp_path / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert (status, "Traceback" in output) == (0, False), output + (tmp_path / "vllm.log").read_text()[-4000:]
    answers = dict(re.findall(r"(before|after|still|recovered): +(.*)", output))
    assert [word == "pineapple" for word in answers.values()] == [False, True, True, True], output
    assert "holding requests until the first update" in output
    assert "'model.norm.weight' has 1 NaN" in output
