"""The demo, the RL loop, the doctor and the benchmark, run as a user runs them."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cli.support import COMMAND
from tests.support.actors import wait_until
from tests.support.jobs import free_port


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    characters = {character: index for index, character in enumerate("0123456789max(,)=?")}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(characters),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="20kB")
    return folder


@pytest.mark.slow
def test_the_demo_on_a_terminal(small_model):
    ours, theirs = pty.openpty()
    size = {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"}
    demo = subprocess.Popen([COMMAND, "demo", small_model], stdout=theirs, stderr=theirs, env={**os.environ, **size})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert demo.wait() == 0, shown.decode()
    assert shown.count(b": yes") == 2
    assert b"worker 1:   0%|" in shown
    assert b"delivered" in shown


def group_members(group):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
            members += [path] * (int(its_group) == group and state != "Z")
    return members


@pytest.mark.slow
def test_the_demo_cleans_up_after_ctrl_c(small_model):
    with subprocess.Popen(
        [COMMAND, "demo", small_model],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
    ) as demo:
        assert any("worker 1" in line for line in demo.stdout)
        assert len(group_members(demo.pid)) >= 5
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.communicate()[1].strip() == "checkpoint-engine: interrupted"
    assert demo.returncode == 130
    wait_until(lambda: not group_members(demo.pid), "its processes to end")


@pytest.mark.slow
def test_the_benchmark_gives_every_target_a_ratio():
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.01", "--repeats=1"])
    rows = json.loads(output)["rows"]
    assert sorted(row["target"] for row in rows if row["target"]) == [1.05, 1.05, 1.3, 1.3, 1.3, 1.5, 1.5, 2, 2.3]
    assert all(row["ratio"] == row["value"] / row["baseline_value"] > 0 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(("route", "status"), [("streamed", "ok"), ("fastest", "failed")])
def test_the_doctor(route, status):
    doctor = subprocess.run([COMMAND, "doctor", "--json"], capture_output=True, env={**os.environ, "PS_ROUTE": route})
    findings = json.loads(doctor.stdout)
    assert (findings["settings"]["status"], findings["IPC"]["status"]) == (status, status)
    assert route in findings["IPC"]["detail"]
    assert all(finding["fix"] for finding in findings.values() if finding["status"] != "ok")
    assert doctor.returncode == (status == "failed")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_other_suites_run():
    suites = [f"--suite={suite}" for suite in ("overhead", "alternatives", "sharded", "growth", "planning")]
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.01", "--repeats=1", *suites])
    rows = json.loads(output)["rows"]
    assert len(rows) == 1 + 3 + 4 + 4 + 17
    assert [row["met"] for row in rows if "quarter" in row["name"]] == [True]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_suite_of_trainers_runs():
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.01", "--repeats=1", "--suite=trainers"])
    assert [row["target"] for row in json.loads(output)["rows"]] == [3, 2, 3, 2, 0.52]


@pytest.mark.slow
def test_the_suite_of_nixl_runs():
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.02", "--repeats=1", "--suite=nixl"])
    assert [row["target"] for row in json.loads(output)["rows"]] == [0.8, 0.8, None, None]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_suite_of_tcp_runs():
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.02", "--repeats=1", "--suite=tcp"])
    first, *others = json.loads(output)["rows"]  # The others need network namespaces.
    assert first["name"].startswith("a step on loopback")
    assert all(1 < row["ratio"] < 1.5 for row in others if row["unit"] == "MB")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_suite_of_fleets_runs():
    output = subprocess.check_output([COMMAND, "bench", "--json", "--scale=0.02", "--repeats=1", "--suite=fleet"])
    rows = json.loads(output)["rows"]
    assert [row["target"] for row in rows] == [1.3, 1.5, 1.1, 1, 1]
    assert 1 <= rows[2]["ratio"] < 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "mode"), [(None, []), pytest.param(2, [], marks=pytest.mark.exhaustive), (2, ["--async"])]
)
def test_the_rl_loop_learns(small_model, ranks, mode):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port(2)}"]
    launch = [sys.executable, *torchrun, f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
    flags = [f"--model={small_model}", "--steps=60", "--learning-rate=3e-3", *mode]
    output = subprocess.check_output([*launch, "examples/rl_loop.py", *flags], text=True)
    rewards, versions = zip(*re.findall(r"reward (\S+)  version (\w+)  pause", output), strict=True)
    assert len(set(versions)) == 60 - len(mode)  # Running a step behind, it shows one version twice.
    assert sum(map(float, rewards[-15:])) > 1.5 * sum(map(float, rewards[:15]))
