"""A fetch that cannot work says why, and leaves both jobs as they were."""

import os
import signal
import socket
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import zmq
from safetensors.torch import save_file

from checkpoint_engine.base import wire
from checkpoint_engine.errors import DisagreementError, PeerTimeoutError, ProtocolError
from checkpoint_engine.replication.block_layout import BlockLayout
from checkpoint_engine.replication.messages import BlockRequest, Encoding, Extent, Reply
from checkpoint_engine.replication.server import BlockServer
from tests.replication.steps import fetch, is_blank, leases, metas_of, midway, offer
from tests.support.actors import ActorDied, wait_until
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, model


def test_a_closed_source_fails_every_rank_and_the_joiner_works_on(source, job):
    metas, joiner = offer(source, "a", model()), job(2)
    source.close()
    for error in joiner.errors(fetch, "a", metas):
        assert "rank 0 of the source" in str(error)
        assert "has exited" in str(error)
        assert metas["secret"] not in str(error)
    assert joiner.each(lambda state: is_blank(state.ps)) == [True, True]
    joiner.register("a", lambda rank: model())
    assert joiner.update("a") == [fingerprints(model())] * 2


def test_ranks_must_agree_on_the_metas(source, job):
    metas = [offer(source, name, model()) for name in "ab"]
    for error in job(2).errors(lambda state: state.ps.fetch("a", metas[state.rank])):
        assert isinstance(error, DisagreementError)


def test_a_frozen_source_times_out(job, ps):
    source = job(1)
    source.register("a", lambda rank: model())
    metas = metas_of(source)
    os.kill(source.ranks[0].pid, signal.SIGSTOP)
    wait_until(lambda: _all_stopped(source.ranks[0].pid))
    with pytest.raises(PeerTimeoutError, match=r"rank 0 of the source .* did not answer within 0\.3 s"):
        ps.fetch("a", metas, timeout=0.3)
    os.kill(source.ranks[0].pid, signal.SIGCONT)
    ps.fetch("a", metas)
    assert delivered(ps, "a") == fingerprints(model())


def _all_stopped(pid):
    return all(task.read_text().rpartition(") ")[2][0] == "T" for task in Path(f"/proc/{pid}/task").glob("*/stat"))


def test_the_lease_of_a_killed_joiner_expires(source, job, monkeypatch):
    monkeypatch.setenv("PS_LEASE_SECONDS", "0.2")
    metas = offer(source, "a", model(count=64), use_shared_memory_pool=True)

    def die_midway(state):
        with midway(lambda transfer: os.kill(os.getpid(), signal.SIGKILL)):
            state.ps.fetch("a", metas)

    assert isinstance(job(1).errors(die_midway)[0], ActorDied)
    source.unregister_checkpoint("a")
    wait_until(lambda: source._runtime.registry.pool._idle, "the arena to return to the pool")
    assert leases(source) == 0


@pytest.mark.parametrize("unregistered", [False, True])
def test_an_expired_lease_is_taken_again_if_the_checkpoint_is_still_there(source, ps, monkeypatch, unregistered):
    monkeypatch.setenv("PS_LEASE_SECONDS", "0.05")
    metas = offer(source, "a", model(count=64))

    def stall(transfer):
        if unregistered:
            source.unregister_checkpoint("a")
        wait_until(lambda: leases(source) == 0)

    if unregistered:
        with midway(stall), pytest.raises(ProtocolError, match="stale"):
            ps.fetch("a", metas)
        assert is_blank(ps)
    else:
        with midway(stall):
            ps.fetch("a", metas)
        assert delivered(ps, "a") == fingerprints(model(count=64))


def test_a_mapped_file_that_has_changed_is_not_served(source, ps, shm):
    save_file(model(), shm / "a.safetensors")
    metas = offer(source, "a", {}, files=[shm / "a.safetensors"])
    with open(shm / "a.safetensors", "ab") as file:
        file.write(b"more")
    with pytest.raises(ProtocolError, match=r"a\.safetensors"):
        ps.fetch("a", metas)


def test_another_program_at_the_port_is_told_no_secret(source, ps):
    heard = bytearray()

    def answer(listener):
        with listener.accept()[0] as connection, suppress(ConnectionError):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n".ljust(64))
            while data := connection.recv(4096):
                heard.extend(data)

    metas = offer(source, "a", model())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=answer, args=(listener,), daemon=True)
        thread.start()
        with pytest.raises(ProtocolError, match="some other program"):
            ps.fetch("a", {**metas, "ranks": [f"tcp://127.0.0.1:{listener.getsockname()[1]}"]})
        thread.join(60)
    assert heard
    assert metas["secret"].encode() not in heard


def test_bad_requests_are_refused_and_the_source_serves_on(source, ps):
    metas = offer(source, "a", model())
    good = BlockRequest(
        secret=metas["secret"], verb="read", key=(metas["name"], metas["version"], metas["layout"]), lease=""
    )
    first = Extent(0, 0, model()["w0"].nbytes, 1, 0)
    outside = [
        *(first._replace(piece=piece) for piece in (-1, 12, 1 << 70)),
        *(first._replace(offset=offset) for offset in (-2, 2)),
        *(first._replace(run_bytes=run_bytes) for run_bytes in (0, 1)),
        *(first._replace(runs=2, pitch_bytes=pitch_bytes) for pitch_bytes in (-2, 2)),
    ]
    refusals = {
        b"not json": "malformed",
        good.model_copy(update={"protocol": 1}).encode(): "protocol version 2",
        good.model_copy(update={"blocks": [first], "bases": []}).encode(): "does not own",
        good.model_copy(update={"blocks": [first] * 5000, "bases": [None] * 5000}).encode(): "too many",
        **{good.model_copy(update={"blocks": [block], "bases": [None]}).encode(): "does not own" for block in outside},
    }
    for body, refusal in refusals.items():  # Each request gets a new connection, since a refusal may close it.
        with zmq.Context() as context, closing(context.socket(zmq.DEALER)) as dealer:
            dealer.rcvtimeo, dealer.linger = 60_000, 0
            dealer.connect(metas["ranks"][0])
            dealer.send(body)
            (header,) = dealer.recv_multipart()
            assert refusal in wire.decode(Reply, header).refusal
    ps.fetch("a", metas)
    assert delivered(ps, "a") == fingerprints(model())


def _changed(frames, **fields):
    return [wire.decode(Reply, frames[0]).model_copy(update=fields).encode(), *frames[1:]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda frames: frames[:-1],
        lambda frames: [*frames, b"more"],
        lambda frames: [*frames[:-1], bytes(frames[-1]) + b"longer"],
        lambda frames: _changed(frames, digests=[]),
        lambda frames: _changed(frames, forms=[Encoding.SAME]),
        lambda frames: _changed(frames, session="127.0.0.1:1", addresses=[0]),
    ],
)
def test_a_reply_that_does_not_fit_is_refused(source, ps, monkeypatch, spoil):
    read = BlockServer._read
    monkeypatch.setattr(BlockServer, "_read", lambda *args: spoil(read(*args)))
    with pytest.raises(ProtocolError, match=r"does not fit the request|not asked for"):
        ps.fetch("a", offer(source, "a", model()))
    assert is_blank(ps)


@pytest.mark.parametrize(("column", "value"), [("tensor", 12), ("owner", 1), ("start", 1), ("size", 1), ("size", -1)])
def test_a_description_that_is_out_of_bounds_is_refused(source, column, value):
    metas = offer(source, "a", model())
    pieces = source._runtime.replicator._index.block_layout(source._runtime.registry.find("a").manifest.layout)
    columns = {name: np.copy(getattr(pieces, name)) for name in ("tensor", "owner", "start", "size")}
    columns[column][0] = value
    frames = [pieces.catalogue.encoded, wire.pack(wire.Message(), **columns)]
    with pytest.raises(ProtocolError, match="malformed"):
        BlockLayout.decode("key", frames, [0], metas["total_bytes"])


def test_a_name_in_use_on_one_rank_stays_as_it_was_on_all(source, job):
    metas, joiner = offer(source, "a", model(1)), job(2)
    joiner.ranks[0].run(lambda state: state.ps.register_checkpoint("a", named_tensors=model(2)))
    joiner.each(lambda state: state.ps.gather_metas("a"))
    assert all("already registered" in str(error) for error in joiner.errors(fetch, "a", metas))
    assert joiner.update("a") == [fingerprints(model(2))] * 2


def test_leases_are_renewed_while_a_read_outside_the_connection_lasts(source, ps, monkeypatch):
    answer, read = BlockServer._take, Future()

    def spy(server, body):
        before = [lease.deadline._start for lease in server._leases.values()]
        frames = answer(server, body)
        if wire.decode(BlockRequest, body).verb == "renew" and not read.done():
            (lease,) = server._leases.values()
            read.set_result(lease.deadline._start > before[0])
        return frames

    monkeypatch.setattr(BlockServer, "_take", spy)
    metas = offer(source, "a", model())
    with midway(lambda transfer: transfer._source.wait(0, read.done, 0.01)):
        ps.fetch("a", metas)
    assert read.result()
    assert delivered(ps, "a") == fingerprints(model())
