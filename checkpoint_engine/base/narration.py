"""Tell the user what a long call is doing: a line in the log now and then, and a progress bar on a terminal.

The working thread only notes where it is. A thread of the narrator's reads those notes, so it goes on while the work is
stuck, and a quick call pays nothing for each bucket. If nobody is watching, there is no such thread.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

from checkpoint_engine.base.deadline import Deadline, Progress
from checkpoint_engine.base.threads import start_loop

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

_LOOK_S = 0.2
_BAR_AFTER_S = 1.0
_SLOW_S = 5.0  # A stage is logged when it has lasted this long.
_REMIND_S = 30.0  # The log is never silent for longer than this during a call.
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"

# By the steps that failures name.
_DOING = {
    "begin": "starting",
    "register": "opening its source",
    "wait for room": "waiting for the engines to take an earlier version",
    "wait for engines": "connecting to the engines",
    "probe": "trying which transports reach the workers",
    "gather": "collecting what each rank holds",
    "read": "reading the checkpoint",
    "dry run": "asking the engines whether the checkpoint fits, for which they trace their loaders",
    "quantise": "working out the scales for FP8",
    "check values": "checking the values",
    "snapshot": "taking the snapshot",
    "prefetch": "sending the weights while the engines serve",
    "pause": "pausing the engines, which may first finish their requests",
    "connect": "waiting for the workers to connect",
    "open": "planning the transfer, and setting up its memory",
    "load": "loading the weights",
    "release": "freeing the transfer's memory",
    "post-hook": "letting the workers process their new weights",
    "req_func": "ending its requests to the workers",
    "resume": "resuming the engines",
    "describe": "asking the source for the checkpoint's layout",
    "allocate": "allocating memory",
    "transfer": "fetching the checkpoint",
}


class Stepping(Protocol):
    """A collective call, as far as the narrator reads it."""

    verb: str
    step: str
    awaited: Callable[[], str]  # Whom it is waiting for, or nothing.


class _Meter(NamedTuple):
    what: str
    share_done: Callable[[], float]
    age: Deadline


class _Narrator:
    def __init__(self, subject: str, draws_bars: bool) -> None:
        self.call: Stepping | None = None
        self.meters: list[_Meter] = []
        self._subject, self._draws_bars = subject, draws_bars
        self._started = self._logged_at = self._stage_began = time.monotonic()
        self._stage = ""
        self._drawn: tuple[_Meter, tqdm[NoReturn]] | None = None
        self._ended = threading.Event()
        self._thread = start_loop("narrator", self._watch)

    def _watch(self) -> None:
        try:
            while not self._ended.wait(_LOOK_S):
                meter = next(iter(self.meters), None)
                self._draw(meter if self._draws_bars and meter and meter.age.waited_s >= _BAR_AFTER_S else None)
                self._log_if_slow(meter, self.call)
        finally:
            self._draw(None)

    def _draw(self, meter: _Meter | None) -> None:
        if self._drawn and self._drawn[0] is not meter:
            self._drawn[1].close()
            self._drawn = None
        if meter is None:
            return
        percent = 100 * min(meter.share_done(), 1)
        if self._drawn is None:
            from tqdm import tqdm  # Workers import this module, and draw nothing.

            label = f"{self._subject}, {meter.what}"
            self._drawn = meter, tqdm(desc=label, total=100, initial=percent, leave=False, bar_format=_BAR, miniters=0)
        else:
            self._drawn[1].update(percent - self._drawn[1].n)

    def _log_if_slow(self, meter: _Meter | None, call: Stepping | None) -> None:
        now, stage = time.monotonic(), _stage_of(meter, call)
        if stage != self._stage:
            self._stage, self._stage_began = stage, now
        is_news = self._logged_at <= self._stage_began and now - self._stage_began >= _SLOW_S
        if not (is_news or now - self._logged_at >= _REMIND_S):
            return
        self._logged_at = now
        if meter:
            stage += f" ({meter.share_done():.0%} done)"
        if call and (awaited := call.awaited()):
            stage += f". It is waiting for {awaited}"
        if self._drawn:
            self._drawn[1].clear()  # The next look draws it again, below the line.
        logger.info("%s has run for %.0f s, and is %s", self._subject, now - self._started, stage)

    def close(self) -> None:
        self._ended.set()
        if time.monotonic() - self._started >= _BAR_AFTER_S:  # A quick call has drawn nothing, and need not wait.
            self._thread.join(1)  # The bar is wiped before the caller prints anything.


def _stage_of(meter: _Meter | None, call: Stepping | None) -> str:
    if call is None:
        return meter.what if meter else "preparing, or waiting for the server's earlier calls"
    stage = meter.what if meter else _DOING.get(call.step, f"at step {call.step!r}")
    return f"undoing a failed update: {stage}" if call.verb == "restore" else stage


_narrator: ContextVar[_Narrator | None] = ContextVar("narrator", default=None)
_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


@contextmanager
def narrated(verb: str, name: object, rank: int) -> Iterator[None]:
    """Report the progress of one public method, called for the checkpoint `name`. Only rank 0 reports."""
    with ExitStack() as stack:
        if rank == 0 and ((draws_bars := _is_on_a_terminal()) or logger.isEnabledFor(logging.INFO)):
            narrator = _Narrator(f"{verb} {name!r}" if isinstance(name, str) else verb, draws_bars)
            stack.callback(narrator.close)
            stack.callback(_narrator.reset, _narrator.set(narrator))
        yield


def _is_on_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # A program may have replaced or closed it.
        return False


def follow(call: Stepping) -> None:
    """This thread has begun a collective call."""
    if narrator := _narrator.get():
        narrator.call = call


@contextmanager
def metered(what: str, share_done: Callable[[], float]) -> Iterator[None]:
    """Show the progress of long work. `share_done` gives the fraction done, from 0 to 1, and any thread may call it."""
    meter, narrator = _Meter(what, share_done, Deadline(0)), _narrator.get()
    token = _meter.set(meter)
    if narrator:
        narrator.meters.append(meter)
    try:
        yield
    finally:
        _meter.reset(token)
        if narrator:
            narrator.meters.remove(meter)


@contextmanager
def metered_bytes(what: str, total_bytes: int, progress: Progress) -> Iterator[Progress]:
    """`metered`, for work that reports bytes. Yields the callback to use in place of `progress`."""
    done_bytes = 0

    def count(nbytes: int) -> None:
        nonlocal done_bytes
        done_bytes += nbytes
        progress(nbytes)

    with metered(what, lambda: min(done_bytes / max(total_bytes, 1), 1)):
        yield count


def share_done() -> float:
    """How far this thread's metered work is. A worker tells its rank, which shows it."""
    return meter.share_done() if (meter := _meter.get()) else 0
