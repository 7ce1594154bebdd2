"""The port that serves blocks: requests are worked on side by side, and a bad client costs only itself."""

import socket
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoint_engine.base import wire
from checkpoint_engine.replication import zmtp
from checkpoint_engine.replication.connection import Connection, host_and_port
from checkpoint_engine.replication.listener import Listener
from checkpoint_engine.replication.messages import MAX_REQUEST_BYTES, ReplyHead, RequestHead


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
