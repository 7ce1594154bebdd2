"""What a trainer must know of this package's code in vLLM."""

from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.engines.contract import PLUGIN
from checkpoint_engine.update.record import Holding

BACKEND = PLUGIN
"""The name of the plug-in's weight-transfer backend."""
EXTENSION = "checkpoint_engine.worker.VllmColocateWorkerExtension"
DISPATCHER = "checkpoint_engine_call"
"""The method that the plug-in adds to all workers, to call the extension's methods on those started without it."""
FREE_ADAPTERS = "checkpoint_engine_free_adapters"
"""The extension's method that frees unloaded adapters."""
PAUSE = "checkpoint_engine_pause"
LOAD_UNPAUSED = "checkpoint_engine_load_unpaused"
"""Two methods that are called like a worker's, and that the plug-in answers in the engine core."""
IN_MEMORY = "checkpoint-engine:memory"
"""The path under which an adapter that has no files is registered."""
NEWEST_TESTED = (0, 36)
"""In a later release of vLLM, no shortcut is taken that depends on how its loaders or its scheduler work inside."""


def is_started_by_us(config: Any) -> bool:
    """Whether the engine of a `VllmConfig` has `--load-format checkpoint_engine`."""
    return bool(config.load_config.load_format == BACKEND)


class Lockstep(wire.Message):
    """Data-parallel replicas that take every step together."""

    address: str  # The address of their rendezvous.
    workers: int  # The total over all the replicas.


class Description(wire.Message):
    """What a worker says of itself before a session."""

    release: str
    build: str = ""  # Its `BUILD`.
    device_id: str | None  # None on the CPU, where workers pair with ranks by position.
    holding: Holding
    is_torn: bool  # Its weights are partly overwritten. False if they are loaded but not yet committed.
    is_empty: bool = False  # It has this package's load format, and no weights yet, or none since a sleep.
    asleep: bool
    quantised: bool
    multimodal: bool
    steps_on_demand: bool  # Its scheduler runs in its client's process, and only within the client's calls.
    lockstep: Lockstep | None
    stale_connectors: list[str]  # The connectors whose cache cannot be reset.
    shared_connectors: list[str]  # The connectors whose cache other engines may read.
    pauses_in_core: bool = False  # The plug-in sets this in the engine core, as the description passes through.
