"""What a trainer must know of this package's code in SGLang."""

from checkpoint_engine.base import wire
from checkpoint_engine.update.record import Holding

ROUTE = "/checkpoint_engine"
"""The plug-in's route. A `POST` with `{"method": ..., "arguments": [...]}` calls a method of `frontend.Frontend`."""
ENTRY = "checkpoint_engine_call"
"""The coroutine that the plug-in adds to SGLang's tokenizer manager, and that takes the same method and arguments."""
OLDEST = (1, 0)
"""The plug-in does nothing in an earlier release of SGLang."""


class WorkerDescription(wire.Message):
    """What one of SGLang's schedulers says of itself. Each is a process with one device."""

    device_id: str | None  # None on the CPU, where workers pair with ranks by position.
    holding: Holding
    quantised: bool
    asleep: bool  # Its weights have no memory.
    is_held: bool  # Its last pause was an update's, and not its user's.
    shared_caches: list[str]  # The kinds of store that other engines may read and write.
    refusal: str  # Why it can take no update, or nothing.
    is_empty: bool = False  # The scheduler was started with this package's load format, and has no weights now.


class Description(wire.Message):
    release: str
    build: str = ""  # Its `BUILD`.
    version: str
    paused: bool
    workers: list[WorkerDescription]  # In the order of their positions.
