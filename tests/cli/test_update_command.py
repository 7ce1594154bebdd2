"""The torchrun script and `checkpoint-engine update`, against stand-in engines."""

import json
import stat
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from checkpoint_engine.cli import main
from tests.cli.support import COMMAND
from tests.support.files import write_folder
from tests.support.jobs import free_port
from tests.support.stand_ins import Sglang, Vllm
from tests.support.tensors import fingerprints, model

WEIGHTS = fingerprints(model())


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "m", model())


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stand_in"), [("vllm", Vllm), ("sglang", Sglang)])
def test_the_command_starts_its_own_ranks(folder, kind, stand_in):
    with closing(stand_in(2)) as engine:
        flags = [f"--checkpoint-path={folder}", f"--engine={kind}", f"--endpoint={engine.url}", "--device=cpu"]
        subprocess.run([COMMAND, "update", "--ranks=2", "--verify", *flags], check=True)
        assert engine.served == [[WEIGHTS, WEIGHTS]]


@pytest.mark.parametrize(
    ("kind", "variable", "start"),
    [
        ("vllm", "VLLM_API_KEY", partial(Vllm, token="sesame")),
        ("sglang", "SGLANG_ADMIN_API_KEY", partial(Sglang, admin_key="sesame")),
    ],
)
def test_the_key_comes_from_the_environment_and_is_never_shown(folder, kind, variable, start, monkeypatch, capsys):
    with closing(start()) as engine:
        flags = [f"--checkpoint-path={folder}", f"--engine={kind}", f"--endpoint={engine.url}", "--device=cpu"]
        for wrong, cause in [("hunter2", "401"), ("hunter2\nmore", variable)]:
            monkeypatch.setenv(variable, wrong)
            assert main(["update", *flags]) == 1
            message = capsys.readouterr().err
            assert cause in message
            assert "hunter2" not in message
        monkeypatch.setenv(variable, "sesame\n")
        assert main(["update", *flags]) == 0
        assert engine.served == [[WEIGHTS]]


def test_wake_updates_a_sleeping_engine(folder):
    with closing(Vllm()) as engine:
        engine.route_sleep({}, None)
        assert (
            main(["update", f"--checkpoint-path={folder}", f"--endpoint={engine.url}", "--wake", "--device=cpu"]) == 0
        )
        assert (engine.served[-1], engine.asleep) == ([WEIGHTS], set())


def test_mistakes_end_in_a_message(folder, capsys):
    for flags, cause in [
        ([], "give --checkpoint-path"),
        (["--load-metas-file=metas", "--metas-url=http://127.0.0.1:1"], "not both"),
        ([f"--checkpoint-path={folder}/absent"], "absent: No such file"),
        ([f"--checkpoint-path={folder}", f"--endpoint=http://127.0.0.1:{free_port()}", "--timeout=0.3"], "was not up"),
    ]:
        assert main(["update", "--device=cpu", *flags]) == 1
        assert cause in capsys.readouterr().err
