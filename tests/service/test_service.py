"""The HTTP service, in processes started as a user starts them."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest

from checkpoint_engine.cli import main
from checkpoint_engine.errors import PeerTimeoutError
from checkpoint_engine.replication.metas import of_newest
from checkpoint_engine.service.access import MAX_BODY_BYTES
from checkpoint_engine.service.call_queue import CallQueue
from checkpoint_engine.service.metrics import Metrics
from tests.support.actors import wait_until
from tests.support.files import write_folder
from tests.support.jobs import delivered, free_port
from tests.support.stand_ins import Vllm
from tests.support.tensors import fingerprints, model

TOKEN = "open sesame"
JSON = {"Content-Type": "application/json"}


@contextmanager
def service(arguments, clients, env=None, log=None):
    command = [sys.executable, "-m", *arguments, "--device=cpu"]
    process = subprocess.Popen(command, env={**os.environ, **(env or {})}, stderr=log)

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


@pytest.mark.slow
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


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """One rank, with a token and an allowed folder. Tests that share it use names of their own."""
    root, port = tmp_path_factory.mktemp("service"), free_port()
    (allowed := root / "allowed").mkdir()
    client = on_port(port, headers={"Authorization": f"Bearer {TOKEN}"})
    arguments = ["checkpoint_engine.ps", f"--port={port}", f"--allow-dir={allowed}"]
    with (
        open(root / "log", "w") as log,
        service(arguments, [client], {"PS_SERVICE_TOKEN": TOKEN}, log),
        on_port(port) as stranger,
    ):
        files = {"files": [str(write_folder(allowed / "m", model()))]}
        yield SimpleNamespace(client=client, stranger=stranger, port=port, root=root, allowed=allowed, files=files)


def offer(guarded, name):
    for route in ("files", "gather-metas"):
        body = guarded.files if route == "files" else None
        reply = guarded.client.post(f"/v1/checkpoints/{name}/{route}", json=body)
        assert (reply.status_code, reply.json()) == (200, None)


def test_all_but_health_needs_the_token(guarded):
    assert guarded.stranger.get("/v1/healthz").status_code == 200
    for route in ("/v1/metas", "/metrics", "/v1/checkpoints", "/v1/checkpoints/", "/openapi.json", "/absent"):
        assert guarded.stranger.get(route).status_code == 401
        assert guarded.stranger.get(route, headers={"Authorization": "Bearer no"}).status_code == 401
    for route in ("/v1/checkpoints/a/files", "/v1/healthz"):
        assert guarded.stranger.post(route, content="{", headers=JSON).status_code == 401
    assert "/v1/checkpoints/{name}/update" in guarded.client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize(("token", "status"), [("wrong", b"401"), (TOKEN, b"413")])
def test_a_large_body_is_refused_before_it_has_been_sent(guarded, token, status):
    head = f"POST /v1/metas HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: 100000000"
    with socket.create_connection(("127.0.0.1", guarded.port), 10) as connection, connection.makefile("rb") as reply:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert reply.readline().split()[1] == status


@pytest.mark.parametrize(("excess", "status"), [(0, 400), (1, 413)])
def test_a_chunked_body_has_the_same_limit(guarded, excess, status):
    reply = guarded.client.post("/v1/metas", content=iter([b" " * (MAX_BODY_BYTES - 2 + excess), b"{}"]), headers=JSON)
    assert (reply.status_code, "16 MiB" in reply.text) == (status, bool(excess))


def test_a_list_of_wrong_items_gets_one_error(guarded):
    for route, field in [("files", "files"), ("update", "ranks"), ("update", "only")]:
        reply = guarded.client.post(f"/v1/checkpoints/a/{route}", json={field: [None] * 1000})
        assert [error["loc"] for error in reply.json()["detail"]] == [["body", field, 0]]


def test_mistakes_get_a_4xx_that_says_why(guarded):
    allowed, secret = guarded.allowed, write_folder(guarded.root / "allowed not", model(1))
    (sly := allowed / "sly").mkdir()
    (sly / "model.safetensors").symlink_to(next(secret.glob("*.safetensors")))
    for route, body, status, cause in [
        ("a/files", {"files": [str(secret)]}, 403, "--allow-dir"),
        ("a/files", {"files": [f"{allowed}/../allowed not"]}, 403, "--allow-dir"),
        ("a/files", {"files": [str(sly)]}, 403, "--allow-dir"),
        ("a/gather-metas", None, 403, "--allow-dir"),
        ("a/files", {"files": [str(allowed / "absent")]}, 400, "No such file"),
        ("a/files", {"files": [str(allowed / ("x" * 5000))]}, 400, "too long"),
        ("a/files", {"files": ["~nouser/x"]}, 400, "~nouser/x"),
        ("a/files", {"files": ["a\0"]}, 400, "not a path"),
        ("a/files", {"files": ["\ud800"]}, 400, "not a path"),
        ("a/files", {"files": "one"}, 422, "list"),
        ("a/files", {"files": "\ud800"}, 422, "list"),
        ("a/files", {"files": [float("nan")]}, 422, "string"),
        ("a/update", {}, 400, "has not been gathered"),
        ("a/files", guarded.files, 200, ""),
        ("a/files", {"files": []}, 400, "already registered"),
        ("a/gather-metas", None, 200, ""),
        ("a/update", {"ranks": [4]}, 400, "ranks of this job"),
        ("a/update", {"inference_group_ranks": [4]}, 400, "no rank of this job"),
        ("a/update", {"only": ["absent"]}, 400, "absent"),
        ("a/update", {"only": ["\ud800"]}, 400, "ud800"),
        ("a/update", {"timeout": float("inf")}, 422, "finite"),
        ("a/update", {"timeout": 0.2}, 504, "none connected"),
    ]:
        reply = guarded.client.post(f"/v1/checkpoints/{route}", content=json.dumps(body), headers=JSON)
        assert (reply.status_code, cause in reply.text) == (status, True), (route, reply.text)


def test_only_and_verify_are_honoured_and_unknown_fields_named(guarded):
    def post(route, body):
        return guarded.client.post(f"/v1/checkpoints/fields/{route}", json=body).raise_for_status().json()

    assert post("files", {**guarded.files, "dtype": "fp8"}) == {"unknown_fields": ["dtype"]}
    assert post("gather-metas", {"b": 1, "a": 2}) == {"unknown_fields": ["a", "b"]}
    assert guarded.client.post("/v1/checkpoints/fields/gather-metas", content="no JSON").json() is None
    with closing(Vllm()) as engine:
        asking = {"update_url": f"{engine.url}/collective_rpc", "timeout": 1e300}
        report = post("update", {**asking, "only": ["w3"], "verify": True, "olny": ["w1"]})
        assert engine.weights == [fingerprints({"w3": model()["w3"]})]
        assert (report["unknown_fields"], report["workers"][0]["verified"]) == (["olny"], True)
        assert "unknown_fields" not in post("update", asking)


def test_gathering_a_name_that_nobody_has_changes_nothing(guarded):
    offer(guarded, "followed")
    before = [guarded.client.get(route).json() for route in ("/v1/metas", "/v1/checkpoints")]
    reply = guarded.client.post("/v1/checkpoints/typo/gather-metas")
    assert (reply.status_code, "'typo'" in reply.text) == (400, True)
    assert [guarded.client.get(route).json() for route in ("/v1/metas", "/v1/checkpoints")] == before


@pytest.mark.parametrize("name", ["org/model", "a/files", "50%2F", "é\n"])
def test_any_name_works_when_escaped(guarded, name):
    offer(guarded, escaped := quote(name, safe=""))
    assert guarded.client.get("/v1/metas").json()["name"] == name
    assert guarded.client.delete(f"/v1/checkpoints/{escaped}").status_code == 200
    assert name not in [row["name"] for row in guarded.client.get("/v1/checkpoints").json()]


def test_a_line_break_stays_text_in_the_log(guarded):
    for path in ("/x\nforged", f"{guarded.allowed}/x\rforged", f"{guarded.allowed}/x\u2028forged"):
        assert guarded.client.post("/v1/checkpoints/x%0Aforged/files", json={"files": [path]}).is_client_error
    assert guarded.client.post("/v1/checkpoints/x%0Aforged/gather-metas").is_client_error
    lines = [line for line in (guarded.root / "log").read_text().splitlines() if "forged" in line]
    assert ["failed" in line for line in lines] == [True] * 4


def test_an_engine_starts_from_what_was_delivered_and_not_from_what_is_only_gathered(guarded):
    def newest():
        return guarded.client.get(of_newest(f"http://127.0.0.1:{guarded.port}/v1/metas")).json()["name"]

    offer(guarded, "first")
    with closing(Vllm()) as engine:
        guarded.client.post("/v1/checkpoints/first/update", json={"update_url": f"{engine.url}/collective_rpc"})
        offer(guarded, "second")
        assert (newest(), guarded.client.get("/v1/metas").json()["name"]) == ("first", "second")
        guarded.client.post("/v1/checkpoints/second/update", json={"update_url": f"{engine.url}/collective_rpc"})
    assert newest() == "second"


def test_metas_go_out_and_come_in(guarded, ps, monkeypatch):
    offer(guarded, "out")
    monkeypatch.setenv("PS_SERVICE_TOKEN", TOKEN)
    ps.fetch("copy", f"http://127.0.0.1:{guarded.port}")
    assert delivered(ps, "copy") == fingerprints(model())

    ps.register_checkpoint("new", named_tensors=model(2))
    ps.gather_metas("new")
    assert guarded.client.post("/v1/metas", json={"not": "metas"}).status_code == 400
    assert guarded.client.post("/v1/metas", json=ps.get_metas()).status_code == 200
    with closing(Vllm()) as engine:
        guarded.client.post("/v1/checkpoints/out/update", json={"update_url": f"{engine.url}/collective_rpc"})
        assert engine.weights == [fingerprints(model(2))]
    offer(guarded, "after")  # Drops the loaded metas.


@pytest.mark.slow
def test_ranks_get_back_in_step_after_a_lost_request(shm, tmp_path):
    clients = [on_socket(shm / f"{rank}.sock") for rank in (0, 1)]
    arguments = ["checkpoint_engine", "--uds", str(shm / "{rank}.sock"), "--ranks=2", "--timeout=3"]
    parts = {(rank, step): model(step, prefix=f"r{rank}.") for rank in (0, 1) for step in (1, 2)}
    folders = {key: write_folder(tmp_path / str(key), tensors) for key, tensors in parts.items()}

    def register(rank, step):
        clients[rank].delete("/v1/checkpoints/a")
        clients[rank].post("/v1/checkpoints/a/files", json={"files": [str(folders[rank, step])]}).raise_for_status()

    def on_both(route, *bodies):
        posts = [
            pool.submit(c.post, f"/v1/checkpoints/a/{route}", json=b) for c, b in zip(clients, bodies, strict=True)
        ]
        return [post.result().status_code for post in posts]

    def check_update(step):
        assert on_both("gather-metas", None, None) == [200, 200]
        assert on_both("update", {"update_url": f"{engine.url}/collective_rpc", "timeout": 60}, {"timeout": 60}) == [
            200,
            200,
        ]
        assert engine.weights == [fingerprints({**parts[0, step], **parts[1, step]})] * 2

    with closing(Vllm(2)) as engine, ThreadPoolExecutor() as pool, service(arguments, clients):
        register(0, 1), register(1, 1)
        alone = clients[0].post("/v1/checkpoints/a/gather-metas")
        assert (alone.status_code, "rank 1" in alone.text) == (504, True)
        assert [client.get("/v1/healthz").status_code for client in clients] == [200, 200]
        check_update(1)

        # Rank 0's requests for step 1 are delayed until rank 1 has given up and gone on to step 2.
        register(1, 1)
        assert clients[1].post("/v1/checkpoints/a/gather-metas").status_code == 504
        register(1, 2), register(0, 1)
        assert on_both("gather-metas", None, None) == [409, 409]
        register(0, 2)
        check_update(2)


def test_a_request_that_waited_in_the_queue_is_late_and_not_lost(job, tmp_path):
    def behind_slow_work(state):
        async def queued():
            queue = CallQueue(state.ps, Metrics(lambda: 0))
            slow = queue.change("register", lambda: ((tmp_path / "busy").touch(), wait_until((tmp_path / "go").exists)))
            await asyncio.gather(slow, queue.change("gather", lambda: queue.gather("a", 3600)))

        asyncio.run(queued())

    pair = job(2, workers=[None] * 2)
    late = pair.ranks[1].submit(behind_slow_work)
    wait_until((tmp_path / "busy").exists)
    early = pair.ranks[0].submit(lambda state: CallQueue(state.ps, Metrics(lambda: 0)).gather("a", 0.1))
    assert isinstance(early.outcome()[1], PeerTimeoutError)
    (tmp_path / "go").touch()
    assert isinstance(late.outcome()[1], PeerTimeoutError)


@pytest.mark.slow
def test_without_a_token_web_pages_are_refused():
    client = on_port(port := free_port())
    with service(["checkpoint_engine", "serve", f"--port={port}"], [client]):
        assert client.get("/v1/checkpoints").json() == []
        for headers in ({"Origin": "http://page.example"}, {"Host": "rebound.example"}, {"Host": "[x"}):
            assert client.get("/v1/checkpoints", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--host=0.0.0.0", "PS_SERVICE_TOKEN"), ("--allow-dir=/no/such", "no such"), ("--allow-dir=~nouser", "no such")],
)
def test_unsafe_or_wrong_flags_are_refused(capsys, flag, cause):
    assert main(["serve", flag]) == 1
    assert cause in capsys.readouterr().err
