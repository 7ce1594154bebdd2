"""The port that serves blocks: requests are worked on side by side, and a bad client costs only itself."""

import socket
import threading
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from checkpoint_engine import errors
from checkpoint_engine.base import wire
from checkpoint_engine.replication import listener as listening_module
from checkpoint_engine.replication import zmtp
from checkpoint_engine.replication.connection import Connection, host_and_port
from checkpoint_engine.replication.listener import Listener
from checkpoint_engine.replication.messages import MAX_REQUEST_BYTES, ReplyHead, RequestHead
from tests.support.actors import wait_until


class Ask(RequestHead):
    number: int


def listening(work):
    return closing(Listener("127.0.0.1", "secret", lambda body: lambda: work(wire.decode(Ask, body).number), 60))


def asking(listener, *numbers):
    connection = Connection(listener.endpoint, "the listener", SimpleNamespace(timeout_s=60, progress=lambda: None))
    connection.greet()
    connection.await_greeting()
    for number in numbers:
        connection.send(Ask(secret="secret", number=number).encode())
    return closing(connection)


def zeros(number):
    return [ReplyHead().encode(), np.zeros(number, np.uint8)]


def answer(connection):
    connection.reply(ReplyHead)
    return len(connection.receive())


def test_replies_keep_their_order_though_the_last_is_ready_first():
    done = [threading.Event() for _ in range(4)]
    done[3].set()

    def work(number):
        assert done[number + 1].wait(60)
        done[number].set()
        return zeros(number)

    with listening(work) as listener, asking(listener, 0, 1, 2) as connection:
        assert [answer(connection) for _ in range(3)] == [0, 1, 2]


def test_a_client_that_does_not_read_holds_up_neither_another_nor_the_end():
    with listening(zeros) as listener, asking(listener, 1 << 26, 1), asking(listener, 5) as connection:
        assert answer(connection) == 5
        threads = list(listener._threads._threads)
        listener.close()
        assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n".ljust(64),
        zmtp.greeting(b"DEALER") + zmtp.header(MAX_REQUEST_BYTES + 1),
        zmtp.greeting(b"DEALER") + zmtp.header(0, zmtp.MORE),
    ],
)
def test_a_client_that_breaks_the_protocol_is_dropped(data):
    with listening(zeros) as listener, socket.create_connection(host_and_port(listener.endpoint), 60) as stray:
        stray.sendall(data)
        heard = b""
        with suppress(ConnectionResetError):
            heard = b"".join(iter(lambda: stray.recv(4096), b""))
        assert zmtp.greeting(b"ROUTER").startswith(heard)
        with asking(listener, 5) as connection:
            assert answer(connection) == 5


def test_a_client_without_the_secret_is_refused_by_no_thread_and_dropped():
    with listening(zeros) as listener, asking(listener) as stranger:
        stranger.send(Ask(secret="other", number=5).encode())
        with pytest.raises(errors.ProtocolError, match="wrong secret"):
            answer(stranger)
        with pytest.raises(errors.PeerDiedError):
            answer(stranger)
        assert not listener._threads._threads


@pytest.mark.parametrize("sent_bytes", [0, 30_000])
def test_clients_that_show_no_secret_hold_little_and_the_oldest_goes_first(monkeypatch, sent_bytes):
    room_bytes = 2 * (listening_module._CONNECTION_BYTES + sent_bytes) + 1000
    monkeypatch.setattr(listening_module, "_MOST_STRANGERS_BYTES", room_bytes)
    with listening(zeros) as listener, asking(listener, 1) as known:
        assert answer(known) == 1
        with asking(listener) as first, asking(listener) as second:
            for stranger in (first, second):
                stranger._socket.sendall(zmtp.header(MAX_REQUEST_BYTES) + bytes(sent_bytes))
            with asking(listener) as third:
                wait_until(lambda: not first.idle)
                assert (second.idle, third.idle) == (True, True)
        known.send(Ask(secret="secret", number=2).encode())
        assert answer(known) == 2


def test_a_lack_of_threads_costs_one_client_and_its_work_is_still_done():
    done = []
    with listening(lambda number: done.append(number) or zeros(number)) as listener:
        no_thread = patch.object(listener._threads, "submit", side_effect=RuntimeError("can't start new thread"))
        with no_thread, asking(listener, 1) as unlucky, pytest.raises(errors.PeerDiedError):
            answer(unlucky)
        with asking(listener, 2) as connection:
            assert (answer(connection), done) == (2, [1, 2])
