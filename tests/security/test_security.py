"""Only those who know the secret are served, and nothing from a socket is trusted."""

import logging
import os
import pickle
import socket
import stat
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import zmq

from checkpoint_engine import errors, update_weights_from_ipc
from checkpoint_engine.base import wire
from checkpoint_engine.base.process import Process
from checkpoint_engine.layout.table import Table
from checkpoint_engine.update import messages
from checkpoint_engine.update.address import Address
from tests.support.jobs import bucket_setting, delivered, load
from tests.support.tensors import fingerprints, model


@pytest.fixture
def ready(ps):
    ps.register_checkpoint("a", named_tensors=model())
    ps.gather_metas("a")
    return ps


def test_an_update_runs_with_unpickling_disabled(job, route):
    def forbid(state):
        def audit(event, args):
            if event == "pickle.find_class" and sys._getframe(1).f_globals["__name__"] != "tests.support.actors":
                raise AssertionError("something was unpickled")

        sys.addaudithook(audit)  # Catches the C unpickler however it was imported.
        pickle.loads = pickle.load = pickle.Unpickler = None

    pair = job(2, route, prepare=forbid)
    pair.register("a", lambda rank: {**model(), **model(rank, prefix=f"r{rank}.")})
    got = pair.update("a", [None, {"w3": slice(2, 5)}], verify=True)
    assert (len(got[0]), got[1]) == (36, fingerprints({"w3": model()["w3"][2:5]}))


def test_strays_and_wrong_secrets_do_not_disturb_an_update(ready, route, monkeypatch, caplog):
    monkeypatch.setenv(*bucket_setting(5000).popitem())
    caplog.set_level(logging.DEBUG)
    got, refusals, secrets = {}, [], []

    def pester(text):
        address = Address.parse(text)
        with zmq.Context.instance().socket(zmq.DEALER) as stray, socket.socket(socket.AF_UNIX) as raw:
            stray.connect(address.endpoint)
            for junk in (b"", b"\xff", pickle.dumps(print), messages.Ack().encode()):
                stray.send_multipart([junk, b"more"])
            raw.connect(address.endpoint.replace("ipc://@", "\0"))
            raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(errors.ProtocolError) as refusal:
            load(replace(address, secret="0" * 32).reveal())
        refusals.append(str(refusal.value))

    def req_func(paths):
        def run(weights):
            pester(paths[0][1])
            got.update(fingerprints(weights))

        secrets.append(Address.parse(paths[0][1]).secret)
        pester(paths[0][1])
        update_weights_from_ipc(None, paths[0][1], run=run)

    report = ready.update("a", req_func)
    assert got == fingerprints(model())
    assert len(refusals) == 13
    assert secrets[0] not in f"{refusals} {report!r} {caplog.text}"


def test_a_worker_refuses_a_server_without_the_secret():
    address, loaded = Address(f"ipc://@checkpoint-engine-test-{os.getpid()}", "0" * 8, 30), []
    with zmq.Context.instance().socket(zmq.ROUTER) as impostor:
        impostor.bind(address.endpoint)

        def echo():
            identity, header = impostor.recv_multipart()
            hello = wire.decode(messages.Hello, header)
            claim = {"protocol": hello.protocol, "ticket": hello.ticket, "nonce": hello.nonce, "proof": hello.proof}
            welcome = messages.Welcome(**claim, rank=0, device_id="CPU-0", process=Process.current())
            impostor.send_multipart([identity, welcome.encode()])

        (thread := threading.Thread(target=echo)).start()
        with pytest.raises(errors.ProtocolError, match="does not have the secret"):
            update_weights_from_ipc(None, address.reveal(), run=loaded.extend)
        thread.join()
    assert not loaded


@pytest.mark.parametrize(
    "change",
    [
        lambda table: {"offset": table.offset + (1 << 20)},
        lambda table: {"offset": table.offset - 64},
        lambda table: {"offset": table.offset + 1},
        lambda table: {"size": table.size * 2},
        lambda table: {"tensor": table.tensor + 1},
        lambda table: {"memory": np.full_like(table.memory, 9)},
    ],
)
def test_a_table_that_points_astray_is_refused(ready, route, monkeypatch, change):
    encode = Table.encoded.func
    monkeypatch.setattr(Table, "encoded", property(lambda table: encode(replace(table, **change(table)))))
    with pytest.raises(errors.WorkerError, match="ProtocolError") as raised:
        delivered(ready, "a")
    assert raised.value.workers == {0: "untouched"}


def test_the_other_packages_address_gets_an_explanation():
    with pytest.raises(errors.UsageError, match="must run this package too"):
        load("ipc://@checkpoint-engine-GPU-1234-0.sock")


WORKER = "import sys; from tests.support.jobs import load; print(len(load(sys.argv[1])))"
ISOLATED = ["unshare", "--net", "--pid", "--ipc", "--fork", "--mount-proc"]


@pytest.mark.slow
def test_a_socket_folder_reaches_a_worker_in_other_namespaces(ready, route, shm, monkeypatch):
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *ISOLATED], capture_output=True).returncode:
        pytest.skip("cannot make namespaces")
    monkeypatch.setenv("PS_SOCKET_DIR", str(folder := shm / "söckets ?"))
    seen = []

    def req_func(paths):
        seen.extend(stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir())
        seen.append(subprocess.check_output([*ISOLATED, sys.executable, "-c", WORKER, paths[0][1]], text=True))

    ready.update("a", req_func)
    assert seen == [0o700, "12\n"]
    ready.close()
    assert os.listdir(folder) == []


def test_a_socket_folder_that_is_too_deep_is_named(ready, tmp_path, monkeypatch):
    monkeypatch.setenv("PS_SOCKET_DIR", str(tmp_path / ("x" * 100)))
    with pytest.raises(errors.UsageError, match=r"PS_SOCKET_DIR is \d+ bytes too long"):
        delivered(ready, "a")
