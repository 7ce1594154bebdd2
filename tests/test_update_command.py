"""The torchrun script and `checkpoint-engine update`, against stand-in engines."""

import json
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from checkpoint_engine.cli import main
from tests.engines.stand_ins import Sglang, Vllm
from tests.support.files import write_folder
from tests.support.jobs import free_port
from tests.support.tensors import fingerprints, model
from tests.test_commands import COMMAND

WEIGHTS = fingerprints(model())


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "m", model())


def test_the_script_waits_for_its_engine_and_another_job_joins(folder, tmp_path, shm):
    port, metas = free_port(), tmp_path / "metas.json"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = [
        *("--checkpoint-path", folder, "--endpoint", f"http://127.0.0.1:{port}", "--inference-parallel-size", "2"),
        *("--checkpoint-name", "step 1", "--update-method", "all", "--custom-dist", "vllm_nccl", "--device", "cpu"),
        *("--save-metas-file", metas, "--sleep-time", "200"),
    ]
    command = [*torchrun, f"--master-port={free_port(2)}", "examples/update.py", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert any("waiting up to" in line for line in script.stderr)
            with closing(Vllm(2, port)) as engine:
                assert any("staying for" in line for line in script.stderr)
                assert engine.served == [[WEIGHTS, WEIGHTS]] * 2
            assert stat.S_IMODE(metas.stat().st_mode) == 0o600
            assert json.loads(metas.read_text())["name"] == "step 1"
            with closing(Vllm(uds=shm / "engine")) as joiner:
                assert main(["update", f"--load-metas-file={metas}", f"--uds={shm / 'engine'}", "--device=cpu"]) == 0
                assert joiner.served == [[WEIGHTS]]
        finally:
            script.terminate()


@pytest.mark.parametrize(("kind", "stand_in"), [("vllm", Vllm), ("sglang", Sglang)])
def test_the_command_starts_its_own_ranks(folder, kind, stand_in):
    with closing(stand_in(2)) as engine:
        flags = [f"--checkpoint-path={folder}", f"--engine={kind}", f"--endpoint={engine.url}", "--device=cpu"]
        subprocess.run([COMMAND, "update", "--ranks=2", "--verify", *flags], check=True)
        assert engine.served == [[WEIGHTS, WEIGHTS]]


def test_mistakes_end_in_a_message(folder, capsys):
    for flags, cause in [
        ([], "give --checkpoint-path"),
        ([f"--checkpoint-path={folder}/absent"], "absent: No such file"),
        ([f"--checkpoint-path={folder}", f"--endpoint=http://127.0.0.1:{free_port()}", "--timeout=0.3"], "was not up"),
    ]:
        assert main(["update", "--device=cpu", *flags]) == 1
        assert cause in capsys.readouterr().err
