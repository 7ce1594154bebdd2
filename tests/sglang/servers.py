"""Real SGLang servers on the loopback interface."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from checkpoint_engine import SglangEngine
from tests.support.forking import Launcher, has_ended
from tests.support.jobs import free_port

KEY = "an-admin-key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
PROMPT = [5, 81, 17, 230, 44, 9]

ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # Without it, each worker needs a NUMA node. Only AMX kernels are bound.
    "SGLANG_HTTP_SERVER_APP_PATH": "tests.sglang.app:app",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
_FLAGS = (
    *("--host", "127.0.0.1", "--device", "cpu", "--attention-backend", "torch_native", "--admin-api-key", KEY),
    *("--skip-tokenizer-init", "--grammar-backend", "none", "--max-total-tokens", "2048"),
    "--sleep-on-idle",
)


def launcher_in(folder):
    """SGLang keeps its caches and sockets in `folder`."""
    return Launcher("tests.sglang.launch", {**ENV, "SGLANG_CACHE_DIR": str(folder), "TMPDIR": str(folder)})


class Server:
    """Starting does not wait."""

    def __init__(self, launcher, folder, model, *flags, env=None, warm_up=False, overlap=False):
        port = free_port()
        self._log = folder / f"server-{port}.log"
        self._log.touch()
        self._answered_at = None
        self.url = f"http://127.0.0.1:{port}"
        self.engine = SglangEngine(self.url, headers=AUTHORISED)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, headers={"Connection": "close"})
        ports = ["--port", str(port)]
        if "--dp-size" not in flags:  # Each plain replica needs a port of its own.
            ports += ["--nccl-port", str(free_port())]
        flags += () if warm_up else ("--skip-server-warmup",)
        flags += () if overlap else ("--disable-overlap-schedule",)
        self._process = launcher.start(self._log, ["--model-path", str(model), *ports, *_FLAGS, *flags], env or {})

    def wait(self):
        deadline = time.monotonic() + 400
        while not has_ended(self._process) and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/model_info").is_success:
                    return self
            time.sleep(0.2)
        raise AssertionError(f"SGLang did not start:\n{self.log()}")

    def log(self):
        return self._log.read_text()[-12_000:]

    def close(self):
        """Killing is quick, but leaves the shared memory that its processes have mapped to be removed here."""
        mapped = set()
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                mapped.update(region.path for region in process.memory_maps())
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for path in mapped:
            if path.startswith("/dev/shm/sgl"):
                Path(path).unlink(missing_ok=True)
        self.http.close()

    @property
    def version(self):
        return self.http.get("/model_info").raise_for_status().json()["weight_version"]

    def post(self, route, **body):
        return self.http.post(route, json=body, headers=AUTHORISED).raise_for_status()

    def checksums(self):
        """SGLang's own checksum of each tensor in each worker."""
        response = self.http.post("/weights_checker", json={"action": "checksum"}, headers=AUTHORISED)
        assert response.is_success, response.text + self.log()
        return [rank["checksums"] for rank in response.json()["ranks"]]

    def request(self, tokens=4, **more):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return {"input_ids": PROMPT, "sampling_params": sampling, **more}

    def answer(self):
        """The likeliest tokens at each step, with their log-probabilities."""
        # A cached prompt is rounded otherwise. After an update, though, what is left in the cache must show.
        if self._answered_at == (version := self.version):
            self.http.post("/flush_cache?timeout=60", headers=AUTHORISED).raise_for_status()
        self._answered_at = version
        return self.sample()

    def sample(self, tokens=4):
        """An answer that may come from the cache."""
        try:
            response = self.http.post("/generate", json=self.request(tokens, return_logprob=True, top_logprobs_num=5))
        except httpx.TransportError as error:
            raise AssertionError(self.log()) from error
        assert response.is_success, response.text + self.log()
        steps = response.json()["meta_info"]["output_top_logprobs"]
        assert [len(step) for step in steps] == [5] * tokens
        return steps
