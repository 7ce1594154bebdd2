"""SmolLM2-135M at TP=1, with this package's plug-in turned off."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from checkpoint_engine import VllmEngine
from checkpoint_engine.replication.metas import write_metas
from tests.support.files import smollm
from tests.support.jobs import bucket_setting
from tests.vllm import models
from tests.vllm.servers import DUMMY, WITH_EXTENSION

LONG = list(range(100, 240))  # More than a block, so that the prefix cache keeps some of it.


@pytest.fixture(scope="module")
def smol(serve):
    folder = smollm()
    reference, server = serve(folder, (), (*DUMMY, *WITH_EXTENSION), VLLM_PLUGINS="kernels,always_cpu")
    short, long = reference.answer(), reference.answer(LONG, 1)
    assert server.answer() != short
    return SimpleNamespace(
        a=folder, b=models.weights(folder, 1), server=server, plain=reference, short=short, long=long
    )


def test_a_then_b_then_a_equals_a_normal_load(smol, ps, route, monkeypatch):
    for name, value in bucket_setting(500_000).items():  # Less than q: so q, k and v are in different buckets.
        monkeypatch.setenv(name, value)
    server, engine = smol.server, VllmEngine(smol.server.url)
    ps.publish("a", smol.a, engine)
    assert server.answer() == smol.short
    ps.publish("b", smol.b, engine)
    assert server.answer(LONG, 1) != smol.long
    report = ps.publish("a again", smol.a, engine)
    assert server.answer(LONG, 1) == smol.long  # Nothing of B's is left in the cache.
    assert server.answer() == smol.short
    assert (report.route, server.get("/weight_info")) == (route, report.version)
    print(report)


def test_a_server_without_the_receiver_is_refused_and_unharmed(smol, ps):
    with pytest.raises(RuntimeError, match="--worker-extension-cls"):
        ps.publish("b", {}, VllmEngine(smol.plain.url))
    assert smol.plain.answer() == smol.short


def test_the_join_command_brings_a_server_up_to_date(smol, ps, tmp_path):
    ps.publish("b", smol.b, VllmEngine(smol.server.url))
    ps.register_checkpoint("a", files=[smol.a])
    ps.gather_metas("a")
    write_metas(tmp_path / "metas.json", ps.get_metas())
    assert smol.server.answer() != smol.short
    arguments = [tmp_path / "metas.json", "--endpoint", smol.server.url]
    subprocess.run([sys.executable, "-m", "checkpoint_engine", "join", *arguments], check=True)
    assert smol.server.answer() == smol.short


@pytest.mark.parametrize("mode", [[], ["--async"]])
def test_the_rl_loop_rolls_out_on_the_server(smol, mode):
    """The loop itself fails if the server's log-probabilities are not the trainer's."""
    flags = ["--steps", "2", "--model", smol.a, "--endpoint", smol.server.url, *mode]
    output = subprocess.check_output([sys.executable, "examples/rl_loop.py", *flags], text=True)
    first, last = re.findall(r"version (\w+)", output)
    assert first != last
    assert smol.server.get("/weight_info").startswith(last)
    print(output)


def test_a_saved_folder_loads_as_it_is(smol, ps, serve, tmp_path):
    ps.register_checkpoint("a", files=[smol.a])
    ps.gather_metas("a")
    ps.save("a", tmp_path / "saved", extra_files=[smol.a / "config.json"]).result()
    (server,) = serve(tmp_path / "saved", ())
    assert server.answer() == smol.short
