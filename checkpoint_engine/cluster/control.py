"""One rank's end of the control channel: what it has been told, and its means of waiting for more."""

import socket
from contextlib import suppress

import zmq

from checkpoint_engine.cluster.links import Link
from checkpoint_engine.cluster.messages import Abort, Pulse, Result, Verdict
from checkpoint_engine.cluster.rendezvous import Member


class Control:
    def __init__(self, link: Link, members: list[Member], rank: int) -> None:
        self.link = link
        self.members = members
        self.rank = rank
        self.results: dict[tuple[int, int], Result] = {}
        self.aborts: dict[int, Abort] = {}
        self.verdicts: dict[int, Verdict] = {}
        self.progress = 0
        self._neighbours = [member for member in members if member.rank != rank and member.process.visible]
        self._bell, self._bell_push = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_push.setblocking(False)
        self.poller = zmq.Poller()
        for source in (self._bell.fileno(), *link.sockets):
            self.poller.register(source, zmq.POLLIN)

    def wake(self, *_: object) -> None:
        """From any thread: have the waiting one look again."""
        with suppress(OSError):
            self._bell_push.send(b"\0")

    def sleep(self, seconds: float) -> None:
        """Until something comes in, at the latest."""
        if any(source == self._bell.fileno() for source, _ in self.poller.poll(int(seconds * 1000) + 1)):
            self._bell.recv(4096)

    def listen(self) -> None:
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
        return [member.rank for member in self._neighbours if member.process.dead]

    def close(self) -> None:
        self.link.close()
        self._bell.close()
        self._bell_push.close()
