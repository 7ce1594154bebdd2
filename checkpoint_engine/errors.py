"""The kinds of error that this package raises, and the record of who failed where."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Party = Literal["rank", "worker", "req_func"]
# "stalled" (waiting for other ranks) and "network" (a collective broke) are symptoms of another rank's trouble.
FailureKind = Literal["died", "error", "disagreement", "timeout", "network", "stalled"]
WorkerState = Literal["untouched", "partly written", "complete"]


@dataclass(frozen=True)
class Failure:
    """One cause of a failed call, as every rank and worker is told it."""

    rank: int
    party: Party
    kind: FailureKind
    step: str
    cause: str
    traceback: str = ""
    is_explained: bool = False  # True for this package's own errors, whose text needs no traceback.

    @classmethod
    def caught(cls, error: BaseException, rank: int, party: Party, step: str, kind: FailureKind = "error") -> "Failure":
        if isinstance(error, DisagreementError):
            kind = "disagreement"
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        trace = "".join(traceback.format_exception(error))
        return cls(
            rank, party, kind, step, _sendable(cause), _sendable(trace), isinstance(error, CheckpointEngineError)
        )

    def as_error(self) -> "CheckpointEngineError":
        """The error that was caught, for another process to raise. One that is not ours becomes a `RemoteError`."""
        error_type = _type_for(self)
        return error_type(self.cause.removeprefix(f"{error_type.__name__}: "))

    def __str__(self) -> str:
        who = f"rank {self.rank}" if self.party == "rank" else f"the {self.party} of rank {self.rank}"
        return f"{who}, at step '{self.step}': {self.cause}"


def _sendable(text: str) -> str:
    if len(text) > 16_000:
        text = f"{text[:8_000]}\n...\n{text[-8_000:]}"
    return text.encode(errors="backslashreplace").decode()


class CheckpointEngineError(RuntimeError):
    """The base of all errors here.

    After a failed collective call, `failures` lists the causes, most telling first, and `workers` gives the
    state of the weights of each target rank's worker.
    """

    failures: tuple[Failure, ...] = ()
    workers: Mapping[int, WorkerState] = {}


class UsageError(CheckpointEngineError, ValueError):
    """A wrong argument or setting, or calls in the wrong order."""


class SourceError(CheckpointEngineError, ValueError):
    """A file or tensor that cannot be part of a checkpoint."""


class ResourceError(CheckpointEngineError):
    """Memory, a port, a device or an optional package is not available."""


class ProtocolError(CheckpointEngineError):
    """A peer is not there, is not who it should be, or sent something malformed."""


class MismatchError(CheckpointEngineError):
    """The checkpoint's tensors do not fit what the worker holds or asked for."""


class VerificationError(CheckpointEngineError):
    """Received bytes do not match the digest computed by the rank that owns them."""


class DisagreementError(CheckpointEngineError):
    """Ranks or workers differ on something that must be the same everywhere."""


class RemoteError(CheckpointEngineError):
    """Another rank, or a `req_func`, raised."""


class WorkerError(RemoteError):
    """A worker raised."""


class PeerDiedError(RemoteError):
    """A rank or a worker exited."""


class PeerTimeoutError(RemoteError):
    """A rank, a worker or a `req_func` made no progress within the timeout."""


class NoAnswerError(RemoteError):
    """An engine or a service cannot be reached, has died, or did not answer in time."""


class Fault(Exception):
    """Carries a `Failure` up to the collective call, where the ranks agree on the error. Users never see it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def explain(headline: str, failures: tuple[Failure, ...], workers: Mapping[int, WorkerState]) -> CheckpointEngineError:
    """Build the error for a failed call. Its type follows from the first failure."""
    first = failures[0]
    distinct = list({failure.cause: failure for failure in reversed(failures)}.values())[::-1]
    lines = [f"{headline}: " + "; ".join(map(str, distinct[:8]))]
    if others := sorted({f.rank for f in failures} - {f.rank for f in distinct[:8]}):
        lines.append(f"Also failed: {name_ranks(others)}.")
    by_state: dict[str, list[int]] = {}
    for rank, state in sorted(workers.items()):
        by_state.setdefault(state, []).append(rank)
    if by_state:
        lines.append("Workers: " + "; ".join(f"{s}: {name_ranks(r)}" for s, r in by_state.items()) + ".")
    if first.traceback and not first.is_explained:
        lines.append(f"On rank {first.rank}:\n{first.traceback.rstrip()}")
    error = _type_for(first)("\n".join(lines))
    error.failures, error.workers = failures, dict(workers)
    return error


def _type_for(failure: Failure) -> type[CheckpointEngineError]:
    """The error class for a failure. It is the same on every rank, whichever rank noticed first."""
    by_kind: dict[FailureKind, type[CheckpointEngineError]] = {
        "died": PeerDiedError,
        "timeout": PeerTimeoutError,
        "stalled": PeerTimeoutError,
        "disagreement": DisagreementError,
    }
    if failure.kind in by_kind:
        return by_kind[failure.kind]
    if failure.party != "rank":
        return WorkerError if failure.party == "worker" else RemoteError
    ours = [CheckpointEngineError]
    for known in ours:
        ours += known.__subclasses__()
    return next((known for known in ours if failure.cause.startswith(f"{known.__name__}: ")), RemoteError)


def require_name(name: object) -> None:
    if not isinstance(name, str):
        raise UsageError(f"a checkpoint's name must be a string, such as 'step-1', not a {type(name).__name__}")


def require_same(what: str, values: Sequence[object]) -> None:
    """Raise `DisagreementError` unless all `values`, one from each rank, are equal."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise DisagreementError(f"ranks disagree on {what}: {values[0]!r} on rank 0, {value!r} on rank {rank}")


def require_same_terms(terms: Sequence[Mapping[str, object]]) -> None:
    for what in terms[0]:
        require_same(what, [of_rank.get(what) for of_rank in terms])


def name_ranks(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + name_some([str(rank) for rank in ranks], 16)


def name_some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
