"""What the tests of engines have in common: clients of stand-ins, and faults at chosen moments."""

import os
import signal
import threading

import psutil

from tests.support.actors import wait_until
from tests.support.stand_ins import operation_in

MOMENTS = ["pause", "label", "load", "bucket", "resume"]


def state_of(server):
    return server.weights[0], server.version, server.paused


def at(server, moment, action):
    """Run `action` once, in the engine: at its first bucket, or as it is asked to pause, label, load or resume."""
    once = threading.Lock()

    def strike(*_):
        if once.acquire(blocking=False):
            action()

    def strike_at_load(body):
        if operation_in(body) == "load":
            strike()

    hooks = {
        "pause": {"pause": strike},
        "label": {"update_weight_version": strike},
        "load": dict.fromkeys(["collective_rpc", "load"], strike_at_load),
        "resume": {"resume": strike},
    }
    if moment == "bucket":
        server.on_bucket = strike
    else:
        server.before |= hooks[moment]


def signaller(actor, number):
    """A function that sends an actor this signal, and returns once it has taken effect."""
    if number != signal.SIGINT:
        process, states = psutil.Process(actor.pid), ["stopped"] if number == signal.SIGSTOP else ["zombie"]

        def has_struck():
            try:
                return process.status() in states
            except psutil.NoSuchProcess:
                return True

        return lambda: (os.kill(actor.pid, number), wait_until(has_struck))

    mark = f"{actor.path}.interrupted"

    def interrupt(*_):
        open(mark, "w").close()
        raise KeyboardInterrupt

    actor.run(lambda state: signal.signal(signal.SIGINT, interrupt) and None)
    return lambda: (os.kill(actor.pid, number), wait_until(lambda: os.path.exists(mark)), os.remove(mark))
