"""A Ray cluster in a network namespace with no way out, and the scripts that run in it."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from unittest.mock import patch

import pytest

from tests.support.actors import Actors
from tests.support.hosts import Host
from tests.vllm.objects import with_descendants
from tests.vllm.servers import ENV

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "WANDB_MODE": "disabled"}
VERL_ON_CPU = {
    "VERL_USE_EXTERNAL_MODULES": "tests.vllm.verl_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # verl registers its FSDP engine under this name.
    "VLLM_SERVER_DEV_MODE": "0",
}


def start_cluster(state, folder):
    import ray

    # Whatever its options, the dashboard's process would call the addresses of clouds' metadata.
    with patch("ray._private.node.Node.start_api_server"):
        options = {"include_dashboard": False, "object_store_memory": 1 << 27, "_node_ip_address": "127.0.0.1"}
        options["resources"] = {"NPU": 2}  # verl needs accelerators that Ray numbers. The example would take GPUs.
        os.environ["RAY_ADDRESS"] = ray.init("local", num_cpus=10, _temp_dir=folder, **options)["address"]


@pytest.fixture(scope="module")
def cluster():
    """An actor of the tests that is connected to it."""
    with closing(Actors()) as actors, tempfile.TemporaryDirectory() as folder:
        driver = Host(actors, "127.0.0.1").start(ENV | QUIET)
        with with_descendants(driver):
            driver.run(start_cluster, folder)
            yield driver


def run_script(cluster, *arguments, **env):
    enter = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net", sys.executable]
    env = cluster.run(lambda state: dict(os.environ)) | env
    ended = subprocess.run([*enter, *arguments], env=env, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[-8000:]
    return ended.stdout


def run_colocated_verl(cluster, folder, *arguments):
    script = ["-m", "tests.vllm.verl_colocated", folder, *arguments]
    assert "all syncs arrived" in run_script(cluster, *script, **VERL_ON_CPU, HF_HOME=str(folder))
