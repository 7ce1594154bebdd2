"""One rank's end of the control channel: what it has been told, and its means of waiting for more."""

import socket
from contextlib import suppress

import zmq

from checkpoint_engine.cluster.links import Link
from checkpoint_engine.cluster.messages import Abort, Pulse, Result, Verdict
from checkpoint_engine.cluster.rendezvous import Member


class Control:
    """Stores the referee's messages by call number, until that call is over on this rank.

    A rank that is behind the others thus finds the outcome of each call that it missed. Only `wake` and
    `dead_neighbours` are for other threads.
    """

    def __init__(self, link: Link, members: list[Member], rank: int) -> None:
        self.link = link
        self.members = members
        self.rank = rank
        self.results: dict[tuple[int, int], Result] = {}
        self.aborts: dict[int, Abort] = {}
        self.verdicts: dict[int, Verdict] = {}
        self.progress = 0
        self._neighbours = [member for member in members if member.rank != rank and member.process.visible]
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self.poller = zmq.Poller()
        for source in (self._wake_reader.fileno(), *link.sockets):
            self.poller.register(source, zmq.POLLIN)

    def wake(self, *_: object) -> None:
        """Wake the thread that is in `sleep`. Any thread may call this."""
        with suppress(OSError):
            self._wake_writer.send(b"\0")

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a polled socket has input or `wake` is called."""
        if any(source == self._wake_reader.fileno() for source, _ in self.poller.poll(int(seconds * 1000) + 1)):
            self._wake_reader.recv(4096)

    def listen(self) -> None:
        """Store all messages that have arrived, without waiting."""
        while (message := self.link.receive()) is not None:
            if isinstance(message, Result):
                self.results[message.call, message.round] = message
            elif isinstance(message, Pulse):
                self.progress = message.progress
            elif isinstance(message, Abort):
                self.aborts[message.call] = message
            else:
                self.verdicts[message.call] = message

    def forget_before(self, call: int) -> None:
        self.results = {key: result for key, result in self.results.items() if key[0] >= call}
        self.aborts = {key: abort for key, abort in self.aborts.items() if key >= call}
        self.verdicts = {key: verdict for key, verdict in self.verdicts.items() if key >= call}

    def dead_neighbours(self) -> list[int]:
        """The ranks whose processes can be seen from here, and have ended."""
        return [member.rank for member in self._neighbours if member.process.dead]

    def close(self) -> None:
        self.link.close()
        self._wake_reader.close()
        self._wake_writer.close()
