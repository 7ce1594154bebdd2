"""The HTTP service, in processes started as a user starts them."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest

from checkpoint_engine.cli import main
from tests.engines.stand_ins import Vllm
from tests.support.actors import wait_until
from tests.support.files import write_folder
from tests.support.jobs import delivered, free_port
from tests.support.tensors import fingerprints, model

TOKEN = "open sesame"


@contextmanager
def service(arguments, clients, env=None):
    process = subprocess.Popen([sys.executable, "-m", *arguments, "--device=cpu"], env={**os.environ, **(env or {})})

    def up(client):
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/v1/healthz").is_success

    with ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.terminate)
        for client in clients:
            wait_until(lambda client=stack.enter_context(client): up(client), "the service")  # noqa: B008
        yield process


def on_socket(path):
    return httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://service", timeout=60)


def on_port(port, **options):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, **options)


def test_two_ranks_update_an_engine_and_stay_responsive(shm, tmp_path):
    folder, clients = write_folder(tmp_path / "m", model()), [on_socket(shm / f"{rank}.sock") for rank in (0, 1)]
    arguments = ["checkpoint_engine", "--uds", str(shm / "{rank}.sock"), "--ranks=2"]
    loading, go_on = threading.Event(), threading.Event()
    with closing(Vllm(2)) as engine, ThreadPoolExecutor() as pool, service(arguments, clients) as process:

        def post(route, *bodies):
            return [pool.submit(client.post, route, json=body) for client, body in zip(clients, bodies, strict=True)]

        assert clients[0].get("/v1/metas").status_code == clients[0].get("/v1/report").status_code == 404
        for route, body in [("files", {"files": [str(folder)]}), ("gather-metas", None)]:
            assert [r.result().status_code for r in post(f"/v1/checkpoints/a b/{route}", body, body)] == [200, 200]

        engine.on_bucket = lambda worker, weights: (loading.set(), go_on.wait())
        asking = {"update_url": f"{engine.url}/collective_rpc", "inference_group_ranks": [0, 1]}
        updates = post("/v1/checkpoints/a b/update", asking, {})
        assert loading.wait(60)
        queued = pool.submit(clients[0].post, "/v1/checkpoints/later/files", json={"files": []})
        assert clients[0].get("/v1/healthz").status_code == 200
        (listed,) = clients[0].get("/v1/checkpoints").json()
        go_on.set()
        report = updates[1].result().json()
        assert queued.result().status_code == 200
        assert engine.weights == [fingerprints(model())] * 2
        assert (listed["name"], listed["version"], listed["tensors"]) == ("a b", report["version"], 12)
        assert clients[1].get("/v1/report").json() == report
        metrics = clients[1].get("/metrics").text
        assert 'checkpoint_engine_calls_total{call="update",outcome="ok"} 1.0' in metrics
        assert f"checkpoint_engine_delivered_bytes_total {float(report['delivered_bytes'])}" in metrics

        engine.fail_on("w3", worker=1)
        failed = [reply.result() for reply in post("/v1/checkpoints/a b/update", asking, {})]
        assert [reply.status_code for reply in failed] == [502, 502]
        assert "cannot load w3" in failed[0].json()["detail"]
        assert failed[0].json()["workers"]["1"] == "partly written"

        assert clients[0].delete("/v1/checkpoints/a b").status_code == 200
        assert [entry["name"] for entry in clients[0].get("/v1/checkpoints").json()] == ["later"]
        process.send_signal(signal.SIGTERM)
        process.wait()
        wait_until(lambda: not os.listdir(shm), "the sockets to go")


def test_tokens_folders_mistakes_and_metas(tmp_path, ps, monkeypatch):
    allowed, port = tmp_path / "allowed", free_port()
    allowed.mkdir()
    folder, secret = write_folder(allowed / "m", model()), write_folder(tmp_path / "allowed not", model(1))
    (sly := allowed / "sly").mkdir()
    (sly / "model.safetensors").symlink_to(next(secret.glob("*.safetensors")))
    client = on_port(port, headers={"Authorization": f"Bearer {TOKEN}"})
    arguments = ["checkpoint_engine.ps", f"--port={port}", f"--allow-dir={allowed}"]
    with service(arguments, [client], {"PS_SERVICE_TOKEN": TOKEN}), on_port(port) as stranger:
        assert stranger.get("/v1/healthz").status_code == 200
        for route in ("/v1/metas", "/metrics", "/v1/checkpoints"):
            assert stranger.get(route).status_code == 401
            assert stranger.get(route, headers={"Authorization": "Bearer no"}).status_code == 401

        for route, body, status, cause in [
            ("a/files", {"files": [str(secret)]}, 403, "--allow-dir"),
            ("a/files", {"files": [f"{allowed}/../allowed not"]}, 403, "--allow-dir"),
            ("a/files", {"files": [str(sly)]}, 403, "--allow-dir"),
            ("a/gather-metas", None, 403, "--allow-dir"),
            ("a/files", {"files": [str(allowed / "absent")]}, 400, "No such file"),
            ("a/files", {"files": "one"}, 422, "list"),
            ("a/update", {}, 400, "has not been gathered"),
            ("a/files", {"files": [str(folder)]}, 200, ""),
            ("a/files", {"files": []}, 400, "already registered"),
            ("a/gather-metas", None, 200, ""),
            ("a/update", {"ranks": [4]}, 400, "ranks of this job"),
            ("a/update", {"inference_group_ranks": [4]}, 400, "no rank of this job"),
            ("a/update", {"timeout": 0.2}, 504, "none connected"),
        ]:
            reply = client.post(f"/v1/checkpoints/{route}", json=body)
            assert (reply.status_code, cause in reply.text) == (status, True), (route, reply.text)

        monkeypatch.setenv("PS_SERVICE_TOKEN", TOKEN)
        ps.fetch("copy", f"http://127.0.0.1:{port}")
        assert delivered(ps, "copy") == fingerprints(model())

        ps.register_checkpoint("new", named_tensors=model(2))
        ps.gather_metas("new")
        assert client.post("/v1/metas", json={"not": "metas"}).status_code == 400
        assert client.post("/v1/metas", json=ps.get_metas()).status_code == 200
        with closing(Vllm()) as engine:
            client.post("/v1/checkpoints/a/update", json={"update_url": f"{engine.url}/collective_rpc"})
            assert engine.weights == [fingerprints(model(2))]


def test_without_a_token_web_pages_are_refused():
    client = on_port(port := free_port())
    with service(["checkpoint_engine", "serve", f"--port={port}"], [client]):
        assert client.get("/v1/checkpoints").json() == []
        for headers in ({"Origin": "http://page.example"}, {"Host": "rebound.example"}):
            assert client.get("/v1/checkpoints", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("flag", "cause"), [("--host=0.0.0.0", "PS_SERVICE_TOKEN"), ("--allow-dir=/no/such", "no such")]
)
def test_unsafe_or_wrong_flags_are_refused(capsys, flag, cause):
    assert main(["serve", flag]) == 1
    assert cause in capsys.readouterr().err
