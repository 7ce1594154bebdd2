"""Programs written for Moonshot AI's package keep working."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import UnixStreamServer

import pytest
import torch

import checkpoint_engine
from checkpoint_engine import api, distributed, errors, ps, worker
from checkpoint_engine.device_utils import DeviceManager


def test_names_are_where_they_were():
    assert checkpoint_engine.ParameterServer is ps.ParameterServer
    assert (
        checkpoint_engine.request_inference_to_update
        is ps.request_inference_to_update
        is api.request_inference_to_update
    )
    assert all(hasattr(checkpoint_engine, name) for name in checkpoint_engine.__all__)
    assert checkpoint_engine.VllmColocateWorkerExtension is worker.VllmColocateWorkerExtension
    assert checkpoint_engine.DeviceManager is DeviceManager
    manager = DeviceManager("cpu")
    assert (manager.device_type, manager.device_module, manager.backend) == ("cpu", torch.cpu, "gloo")
    assert ps._get_physical_gpu_id(manager, 3) == "CPU-3"
    distributed.use_backend(None)
    with pytest.raises(errors.UsageError, match="vllm_hccl"):
        distributed.use_backend("vllm_hccl")


@pytest.mark.slow
def test_a_worker_imports_nothing_heavy():
    program = """
import sys, torch
before = set(sys.modules)
from checkpoint_engine.worker import VllmColocateWorkerExtension, update_weights_from_ipc
print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "zmq" in imported
    assert not imported & {"fastapi", "starlette", "uvicorn", "httpx", "argparse", "click", "tqdm", "cupy", "vllm"}


@pytest.mark.parametrize("over_uds", [False, True])
def test_request_inference_to_update(shm, over_uds):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path == "/collective_rpc" else 500)
            self.end_headers()

        def log_message(self, *args):
            pass

    uds = str(shm / "socket") if over_uds else None
    with UnixStreamServer(uds, Handler) if uds else HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = "http://localhost" if uds else f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        api.request_inference_to_update(f"{url}/collective_rpc", {"GPU-1": "address"}, timeout=7.0, uds=uds)
        with pytest.raises(errors.RemoteError, match="500"):
            api.request_inference_to_update(f"{url}/other", {}, uds=uds)
    assert bodies[0] == {"method": "update_weights_from_ipc", "args": [{"GPU-1": "address"}], "timeout": 7.0}
