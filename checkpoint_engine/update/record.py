"""What a worker's weights are, and who may change them. The worker keeps this record, and trainers only ask for it.

Theory of operation. A trainer's session *claims* the record before it changes anything, and is then the only *writer*
until it is *released*. Every other event names its writer, and is refused if that has been replaced. So a rival, a
trainer that wakes from a freeze, and one that speaks to a restarted engine all change nothing. A rank that fell silent
as the writer is *fenced* once another has committed: its later claims are refused too.

    state     the weights                              writer
    FREE      are `content`                            none
    CLAIMED   are `content`                            one
    WRITING   are partly overwritten                   one
    LOADED    are overwritten, but not yet committed   one
    TORN      are partly overwritten                   none

`content` changes only with a commit. So while the weights are overwritten, it says what a rollback must restore.
The record has no sockets and no clock: its session decides when a silent writer is released.
"""

import secrets
import threading
from collections import deque
from collections.abc import Mapping
from enum import Enum

from checkpoint_engine.base import wire
from checkpoint_engine.errors import UsageError

_MOST_FENCED = 256


class ReplacedError(UsageError):
    """The caller is not, or no longer, the record's writer."""


class FencedError(UsageError):
    """The caller's rank was replaced while it was frozen."""


class State(str, Enum):
    FREE = "free"
    CLAIMED = "claimed"
    WRITING = "writing"
    LOADED = "loaded"
    TORN = "torn"


class Event(Enum):
    CLAIM = "claim"
    WRITE = "write"  # The loader is about to be given a bucket.
    FINISH = "finish"  # The post-hook has returned.
    COMMIT = "commit"
    RELEASE = "release"


TRANSITIONS: Mapping[State, Mapping[Event, State]] = {
    State.FREE: {Event.CLAIM: State.CLAIMED},
    State.TORN: {Event.CLAIM: State.WRITING},
    # An adapter is kept apart from the weights, so it is committed with no write.
    State.CLAIMED: {Event.WRITE: State.WRITING, Event.COMMIT: State.CLAIMED, Event.RELEASE: State.FREE},
    State.WRITING: {Event.WRITE: State.WRITING, Event.FINISH: State.LOADED, Event.RELEASE: State.TORN},
    # A draft model and a rollback are written after the model has been loaded.
    State.LOADED: {Event.WRITE: State.WRITING, Event.COMMIT: State.CLAIMED, Event.RELEASE: State.TORN},
}


class Change(wire.Message):
    """What an update does to a worker's weights."""

    version: str  # The checkpoint's.
    selection: str = ""  # A digest of the names in `only=`, or nothing for all tensors.
    merged: str = ""  # If its tensors have an adapter merged into them: `MergeMark.left_by`.


class Content(wire.Message):
    """Names a set of weights by the updates that made it, from the last one without `only=`."""

    # The version last sent without `only=`, or "" for the engine's own files. When a patch is followed by a patch of
    # other tensors, the older one is folded in: this becomes a digest of the base and that patch.
    base: str = ""
    patch: Change | None = None  # The update with `only=` that lies on top of the base.
    merged_in_base: str = ""

    @property
    def merged(self) -> str:
        """The `merged` of the newest update that had one, unless that has been overwritten."""
        return (self.patch.merged if self.patch else "") or self.merged_in_base

    def beneath(self, selection: str) -> str:
        """An id of the weights beneath an update of this selection.

        An earlier patch of the same selection does not count, since the update overwrites all of it.
        """
        if self.patch is None or self.patch.selection == selection:
            return self.base
        return wire.digest(self.base, self.patch.version, self.patch.selection)

    def after(self, change: Change | None) -> "Content":
        if change is None:
            return self
        if change.selection:
            overwrites_patch = self.patch is not None and self.patch.selection == change.selection
            merged = self.merged_in_base if overwrites_patch else self.merged
            return Content(base=self.beneath(change.selection), patch=change, merged_in_base=merged)
        return Content(base=change.version, merged_in_base=change.merged)


class Holding(wire.Message):
    """A worker's record, as a trainer is told it."""

    worker: str
    is_whole: bool
    content: Content
    label: str | None


class Record:
    """One worker's record. Its methods are safe from any thread.

    Attributes:
        worker: A random id, which a restart changes.
        label: The weight version that the engine was to report for `content`. None until the first commit.
        resuming: Held while the worker itself sends its engine a request, for a writer that has gone.
    """

    def __init__(self) -> None:
        self.worker = secrets.token_hex(8)
        self.state = State.FREE
        self.content = Content()
        self.label: str | None = None
        self.writer: object = None
        self.resuming = threading.Lock()
        self._rank = ""  # The id of the last writer's rank.
        self._silent: set[str] = set()  # The ranks that have fallen silent as writers since the last commit.
        self._fenced = deque[str](maxlen=_MOST_FENCED)
        self._lock = threading.RLock()

    @property
    def holding(self) -> Holding:
        with self._lock:
            is_whole = self.state in (State.FREE, State.CLAIMED)
            return Holding(worker=self.worker, is_whole=is_whole, content=self.content, label=self.label)

    def claim(self, writer: object, rank: str = "") -> None:
        with self._lock:
            if self.writer is not None:
                raise UsageError("another trainer is updating this engine, which takes one update at a time")
            if self.is_fenced(rank):
                raise FencedError(
                    "this trainer froze during an update, and another has updated the engine since. To take the "
                    "engine back, make a new ParameterServer"
                )
            self.state, self.writer, self._rank = TRANSITIONS[self.state][Event.CLAIM], writer, rank
            self._silent.discard(rank)

    def is_fenced(self, rank: str) -> bool:
        return rank in self._fenced

    def note_silence(self, writer: object) -> None:
        """The writer's rank has fallen silent without ending its update."""
        with self._lock:
            if self.writer is writer:
                self._silent.add(self._rank)

    def require_writer(self, writer: object) -> None:
        if self.writer is not writer:
            raise ReplacedError("this update has been replaced: another has begun, or the engine has reloaded")

    def apply(self, writer: object, event: Event) -> None:
        with self._lock:
            self.require_writer(writer)
            if event not in TRANSITIONS[self.state]:
                raise UsageError(f"a worker whose weights are {self.state.value} cannot {event.value} an update")
            self.state = TRANSITIONS[self.state][event]

    def commit(self, writer: object, change: Change | None, label: str | None) -> None:
        """Commit an update.

        `change=None` keeps the content, as after a rollback or an adapter, and `label=None` keeps the label.
        """
        with self._lock:
            self.apply(writer, Event.COMMIT)
            self.content, self.label = self.content.after(change), label or self.label
            self._fenced += self._silent
            self._silent = set()

    def release(self, writer: object) -> None:
        """Give up the claim on the record. This does nothing if the writer has been replaced."""
        with self._lock:
            if self.writer is writer:
                self.apply(writer, Event.RELEASE)
                self.writer = None

    def start_from(self, content: Content, label: str) -> None:
        """The worker has loaded a trainer's version as it started, before any session."""
        with self._lock:
            self.content, self.label = content, label

    def replace(self, from_own_files: bool) -> None:
        """The engine has loaded weights by its own means. They are whole, and equal to no trainer's version."""
        with self._lock:
            self.state, self.writer, self.label = State.FREE, None, None
            self.content = Content() if from_own_files else Content(base=secrets.token_hex(8))
