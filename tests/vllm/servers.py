"""Real vLLM servers on the loopback interface."""

import atexit
import os
import shutil
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx
import psutil

from checkpoint_engine.engines.vllm.contract import BACKEND, EXTENSION
from tests.support.actors import wait_until
from tests.support.forking import Launcher, has_ended
from tests.support.jobs import free_port

WITH_EXTENSION = ("--worker-extension-cls", EXTENSION)
WITH_INSPECTOR = ("--worker-extension-cls", "tests.vllm.inspector.Extension")
WITH_BACKEND = ("--weight-transfer-config", f'{{"backend": "{BACKEND}"}}')
DUMMY = ("--load-format", "dummy")
FROM_TRAINER = ("--load-format", BACKEND)
PROMPT = [5, 81, 17, 230, 44, 9]

ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Set at all, it lets replicas share a NUMA node, which 0.35 refuses otherwise.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}
_FLAGS = (
    *("--host", "127.0.0.1", "--served-model-name", "model", "--skip-tokenizer-init", "--enforce-eager"),
    *(
        "--max-model-len",
        "4096",
        "--kv-cache-memory-bytes",
        str(1 << 27),
        "--compilation-config",
        '{"custom_ops":["none"]}',
    ),
    *("--generation-config", "vllm", "--gpu-memory-utilization", "0.05"),
)


@cache
def _launcher():
    """It ends with this process. Servers are killed, so the sockets that they leave go into a folder of their own."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Launcher("tests.vllm.launch", {**ENV, "TMPDIR": folder})


class Server:
    """Starting does not wait. `folder` is for its log."""

    def __init__(self, folder, model, *flags, port=None, **env):
        port, self._log = port or free_port(2), folder / "log"
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.http.headers["Connection"] = "close"  # The server may close an idle one just as it is reused.
        self._log.write_text("")
        arguments = ["serve", str(model), "--port", str(port), *_FLAGS, *map(str, flags)]
        self._process = _launcher().start(self._log, arguments, env)

    @property
    def pid(self):
        return self._process.pid

    @property
    def version(self):
        return self.get("/weight_info")

    def wait(self):
        deadline = time.monotonic() + 800
        while not has_ended(self._process) and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return self
            time.sleep(0.2)
        raise AssertionError(f"vLLM did not start:\n{self.log()}")

    def log(self):
        return self._log.read_text()[-12_000:]

    def close(self):
        shared = set()  # vLLM kills its own workers before they can remove these.
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                shared |= {Path(found.path) for found in child.memory_maps() if found.path.startswith("/dev/shm/psm_")}
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        wait_until(lambda: has_ended(self._process))
        self.http.close()
        for path in shared:
            path.unlink(missing_ok=True)

    def request(self, prompt=PROMPT, tokens=4, **more):
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return {**body, "logprobs": 5, "return_tokens_as_token_ids": True, **more}

    def answer(self, prompt=PROMPT, tokens=4, replica=None, **more):
        """The likeliest tokens at each step, with their log-probabilities."""
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        response = self.http.post("/v1/completions", json=self.request(prompt, tokens, **more), headers=headers)
        assert response.is_success, response.text + self.log()
        steps = response.json()["choices"][0]["logprobs"]["top_logprobs"]
        assert len(steps) == tokens
        return steps

    def weights(self):
        """Of its first worker. It must have been started with `WITH_INSPECTOR`."""
        return self.post("/collective_rpc", method="fingerprints_in_use")["results"][0]

    def get(self, route):
        (value,) = self.http.get(route).raise_for_status().json().values()
        return value

    def post(self, route, **body):
        return self.http.post(route, json=body).raise_for_status().json()


@contextmanager
def a_long_request(server):
    """It is in flight within the block. The server must have been started with `WITH_INSPECTOR`."""
    server.post("/collective_rpc", method="delay_each_step", args=[0.05])
    with server.http.stream("POST", "/v1/completions", json=server.request(tokens=1000, stream=True)) as response:
        lines = response.iter_lines()  # The request ends when this is collected.
        next(lines)
        yield
    server.post("/collective_rpc", method="delay_each_step", args=[0])
