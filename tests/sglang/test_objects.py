"""`SglangEngine(sglang.Engine(...))`, in a process of its own."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from safetensors.torch import load_file

from checkpoint_engine import ParameterServer, SglangEngine, errors
from tests.sglang.launch import bridge
from tests.sglang.objects import REQUEST, numbers_in, start
from tests.sglang.servers import ENV
from tests.support import tiny
from tests.support.engines import losing_one_answer


def from_plain_code(ps, llm, a, b):
    normal, engine = numbers_in(llm.generate(**REQUEST)), SglangEngine(llm)
    ps.publish("b", b, engine)
    assert numbers_in(llm.generate(**REQUEST)).expected != normal
    llm.release_memory_occupation()
    report = ps.publish("a", a, SglangEngine(llm, wake=True))
    with losing_one_answer(engine), pytest.raises(errors.RemoteError, match="was restored to 'a', and serves"):
        ps.publish("undone", b, engine)
    answer = llm.generate(**REQUEST)
    assert (numbers_in(answer).expected, answer["meta_info"]["weight_version"]) == (normal, report.version)
    with pytest.raises(errors.UsageError, match="cannot be called from two threads"):
        ps.publish_async("later", b, engine)
    return normal


async def from_its_event_loop(ps, llm, a, b, normal):
    with pytest.raises(errors.UsageError, match="would block the Engine's event loop"):
        ps.publish("blocking", b, SglangEngine(llm))
    await asyncio.to_thread(ps.publish, "on a thread", b, SglangEngine(llm))
    assert numbers_in(await llm.async_generate(**REQUEST)).expected != normal
    await asyncio.wrap_future(ps.publish_async("in the background", a, SglangEngine(llm)))
    assert numbers_in(await llm.async_generate(**REQUEST)).expected == normal


def main(folder):
    bridge()
    llm, a = start(folder), load_file(f"{folder}/model.safetensors")
    b = {name: tensor.flip(0) for name, tensor in a.items()}
    with ParameterServer(device="cpu", timeout=60) as ps:
        normal = from_plain_code(ps, llm, a, b)
        llm.loop.run_until_complete(from_its_event_loop(ps, llm, a, b, normal))
    llm.shutdown()


def test_an_engine_object_is_updated_from_plain_code_and_from_its_event_loop(tmp_path):
    tiny.write(tmp_path / "model", "llama")
    env = {**os.environ, **ENV, "SGLANG_CACHE_DIR": str(tmp_path)}
    program = subprocess.Popen([sys.executable, "-m", __name__, tmp_path / "model"], env=env, start_new_session=True)
    try:
        assert program.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
