"""Make something happen in a rank or a worker at one step of the protocol."""

import time
from contextlib import contextmanager
from unittest.mock import patch

from checkpoint_engine import update_weights_from_ipc
from checkpoint_engine.transports.buckets import Views
from checkpoint_engine.transports.pull.messages import Ready
from checkpoint_engine.transports.ring.messages import Filled
from checkpoint_engine.update.rank.req_func import ReqFuncTarget
from checkpoint_engine.update.rank.session import Session
from checkpoint_engine.update.worker.connection import RankConnection
from tests.support.actors import causes
from tests.support.tensors import fingerprints

BUCKETS = 12
BUCKET_STEPS = {"first bucket": 0, "middle bucket": BUCKETS // 2, "last bucket": BUCKETS - 1}
STEPS = ["connect", "open", *BUCKET_STEPS, "release", "post-hook"]
# The step that a rank has come to when it sends each message, whatever the transport.
_RANKS_STEPS = {"Contents": "connect", "Open": "open", "Fetch": "open", "Start": "first bucket"}
_RANKS_STEPS |= {"Release": "release", "Finish": "post-hook"}


def make_workers_remote(state):
    """A `req_func`'s workers are otherwise remote only under `publish_async`, whose thread no signal interrupts."""
    create = ReqFuncTarget.__init__
    ReqFuncTarget.__init__ = lambda *args, paired: create(*args, paired=False)


class Trigger:
    """Runs an action at a step, and leaves the time in a file to show that it did."""

    def __init__(self, step, action, marker):
        self.step, self.action, self.marker = step, action, marker

    def __call__(self, step):
        if step == self.step and not self.marker.exists():
            draft = self.marker.with_suffix(".draft")
            draft.write_text(repr(time.monotonic()))
            draft.rename(self.marker)
            self.action()

    @property
    def fired_at(self):
        assert self.marker.exists(), "the fault never fired"
        return float(self.marker.read_text())


def _bucket_step(index):
    return next((step for step, number in BUCKET_STEPS.items() if number == index), None)


def _before(owner, method, hook):
    original = getattr(owner, method)

    def hooked(self, *args):
        hook(*args)
        return original(self, *args)

    return patch.object(owner, method, hooked)


@contextmanager
def in_rank(trigger):
    def sending(message, *frames):
        if isinstance(message, Filled):
            trigger(_bucket_step(message.index))
        elif isinstance(message, Ready):
            for index in range(message.packed):
                trigger(_bucket_step(index))
        else:
            trigger(_RANKS_STEPS.get(type(message).__name__))

    with _before(Session, "send", sending):
        yield


def take_update(state, address, trigger):
    """In a worker. `state.errors` keeps how it ended, and `state.got` what it loaded."""
    state.got, state.hooked, state.errors = {}, False, []
    loaded, steps = [], {"Contents": "connect", "Fetch": "open", "Release": "release"}

    def run(weights):
        trigger(_bucket_step(len(loaded)))
        loaded.append(None)
        state.got.update(fingerprints(weights))

    def post_hook():
        trigger("post-hook")
        state.hooked = True

    try:
        with (
            _before(RankConnection, "expect", lambda expected: trigger(steps.get(expected.__name__))),
            _before(Views, "over", lambda *args: trigger("open")),
        ):
            update_weights_from_ipc(None, address, None, run=run, post_hook=post_hook)
    except BaseException as error:
        state.errors = causes(error)
        raise
    finally:
        state.ended_at = time.monotonic()
