"""What the tests of engines have in common: clients of stand-ins, and faults at chosen moments."""

import os
import signal
import threading

import psutil

from checkpoint_engine.ps import runtime_of
from checkpoint_engine.replication.metas import NoMetasError, read_metas
from checkpoint_engine.transports.zmq.inlet import ZmqInlet
from checkpoint_engine.update.worker import links
from tests.support.actors import wait_until
from tests.support.stand_ins import client_of, operation_in
from tests.support.tensors import fingerprints, model

MOMENTS = ["pause", "label", "load", "bucket", "resume"]
BEHIND = "does not hold the weights that this update was meant for"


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


def whole(seed, size=4):
    return fingerprints({name: t for rank in range(size) for name, t in model(seed, 3, prefix=f"{rank}.").items()})


def publish(state, seed, engines_by_rank, **options):
    source = model(seed, 3, prefix=f"{state.rank}.")
    return state.ps.publish(f"v{seed}", source, engines_by_rank[state.rank], **options)


def sliced(tensors, want):
    return fingerprints({name: tensors[name][where or ...] for name, where in want.items()})


def mirror_of(server):
    link = next(link for link in links._links if link.owner and link.owner() is server.receivers[-1].record)
    (mirror,) = link.inlets[ZmqInlet].memory._mirrors.held.values()
    return mirror


def patched(base, newer, *names):
    return fingerprints(base | {name: newer[name] for name in names})


def close_for_good(ps, server):
    """A real engine takes far longer to come back than its trainer takes to see its connections close."""
    listener = runtime_of(ps).resources.listener
    ends = runtime_of(ps).publisher._history._connections[repr(client_of(server))]
    server.close()
    with listener._in_use:
        wait_until(lambda: not any(listener.reaches(*end) for end in ends))


def names_in(path):
    """The checkpoints that the file names, from the whole one to the last patch."""
    try:
        metas, names = read_metas(path), []
    except NoMetasError:
        return []
    while metas:
        names, metas = [metas["name"], *names], metas.get("base")
    return names


def await_names(path, *names):
    wait_until(lambda: names_in(path) == [*names])
