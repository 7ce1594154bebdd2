"""What an update needs of an inference engine."""

from abc import ABC, abstractmethod
from typing import Literal, get_args

from pydantic import Field, PositiveInt

from checkpoint_engine.base import wire
from checkpoint_engine.engines.contract import INCOMPLETE, Pause
from checkpoint_engine.engines.vllm.contract import Lockstep
from checkpoint_engine.errors import UsageError
from checkpoint_engine.update.address import Contact
from checkpoint_engine.update.messages import HttpStep, ResumePlan

Handles = dict[str, str]
"""From device ids to the addresses that an engine's workers call."""


class UnfitError(UsageError):
    """An engine lacks something that every update needs. The text gives the cause and, after a colon, the remedy."""

    def __init__(self, text: str, part: Literal["release", "control routes", "plug-in"] = "control routes") -> None:
        super().__init__(text)
        self.part = part


class Status(wire.Message):
    """What is known of an engine. `Engine.refresh` renews what can change without a restart."""

    workers: PositiveInt
    device_ids: list[str]  # Of the first workers, as far as the engine tells them.
    version: str
    paused: bool
    stays_paused: bool = False  # Its user has paused it, and no update resumes it.
    is_empty: bool = False  # The engine was started with this package's load format, and has no weights now.
    release: str = ""  # The engine's.
    build: str = ""  # That of this package in the engine, as `contract.BUILD` gives it.
    identity: str = ""  # It differs between engines, and after a restart.
    worker_ids: list[str] = Field(default_factory=list)  # The `Record.worker` ids of the first workers.
    features: list[str] = Field(default_factory=list)  # Notes that the engine's client makes for itself.
    quantised: bool = False  # If so, a survey can tell which tensors it needs in FP8.
    elsewhere: bool = False  # None of its workers is colocated with a rank.
    located: bool = False  # Its workers have been asked where they are.
    lockstep: Lockstep | None = None  # Set if it takes every step together with other engines.
    shared_caches: list[str] = Field(default_factory=list)  # The kinds of store that it may share with other engines.

    @property
    def serving(self) -> bool:
        return not self.paused and self.version != INCOMPLETE


def checked_pause(pause: Pause) -> Pause:
    if pause not in get_args(Pause):
        raise UsageError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
    return pause


class Engine(ABC):
    """A client of one engine. Each method blocks, and raises if the engine refuses.

    What a client needs to know of its engine from one update to the next is in the `Status`.
    """

    contact: Contact | None = None  # For an HTTP server.
    stop_draining_step: HttpStep | None = None  # The request that `stop_draining` sends to an HTTP server.

    @property
    @abstractmethod
    def is_local(self) -> bool:
        """Whether the address is like localhost, so that the same `repr` means another engine on another host."""

    def check_thread(self, background: bool) -> None:  # noqa: B027
        """Raises if the engine cannot be updated while this thread blocks or, with `background`, keeps running."""

    @abstractmethod
    def status(self, timeout_s: float) -> Status:
        """Raises a `NoAnswerError`, or an `HttpError` of 500 or more, if the engine is not up yet."""

    def require_single(self, status: Status, timeout_s: float) -> None:  # noqa: B027
        """Raises if requests go to several engines, as they do through a load balancer."""

    @abstractmethod
    def refresh(self, status: Status, timeout_s: float) -> Status:
        """Bring up to date the status of an engine that has not restarted, with as few requests as can be."""

    def check_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        """Raises unless it can serve a LoRA adapter under this name."""
        raise UsageError("it takes no adapters: leave out adapter=, and the adapter is merged into the weights")

    @abstractmethod
    def call_workers(self, status: Status, handles: Handles, timeout_s: float | None) -> None:
        """Have each worker call its address, for an operation that changes no weight."""

    @abstractmethod
    def pause(self, status: Status, timeout_s: float) -> None:
        """Stop answering requests, and make the weights writable."""

    def stop_draining(self, timeout_s: float) -> None:  # noqa: B027
        """Make a pause that still waits for requests in flight end at once, so that the engine can be resumed."""

    @abstractmethod
    def load(self, status: Status, handles: Handles) -> None:
        """Have the workers load, and drop all that was computed from the old weights.

        The request has no timeout of its own: the ranks fail the update if the workers stop making progress.
        """

    def serve_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        """Let requests name the adapter that the workers have been given."""
        raise NotImplementedError

    def undo_adapter(self, status: Status, name: str, timeout_s: float) -> None:
        """After a failure, restore the adapter that the engine served under this name before."""
        raise NotImplementedError

    @abstractmethod
    def set_version(self, status: Status, version: str, timeout_s: float) -> None: ...

    @abstractmethod
    def resume(self, status: Status, timeout_s: float) -> None: ...

    def resume_plan(self, status: Status, version: str, resume: bool) -> ResumePlan | None:
        """The requests with which a worker can set its engine's version and resume it. None without an HTTP server."""
        return None
