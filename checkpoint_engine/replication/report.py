"""What a fetch did. Every rank gets the same figures, but for the times, which are its own."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class FetchReport:
    """What `fetch` returns: how much came by which means, and how long each stage took."""

    name: str
    version: str  # The source's.
    route: Literal["full", "delta"]
    transport: Literal["zmq", "nixl"]  # What carried whole blocks.
    seconds: float
    total_bytes: int  # Of the checkpoint: the sum of the next three.
    unchanged_bytes: int
    patched_bytes: int
    whole_bytes: int
    network_bytes: int  # Patches and whole blocks, received by all ranks together.
    fallback: str | None = None  # Why the base was of no use, for all of the checkpoint or for a part.
    stages: dict[str, float] = field(default_factory=dict)  # Seconds.

    def __str__(self) -> str:
        lines = [
            f"{self.name} (version {self.version}): {self.total_bytes:,} bytes in {self.seconds:.3f} s, "
            f"{self.route}, {self.transport}",
            f"  network {self.network_bytes:,}; unchanged {self.unchanged_bytes:,}, patched {self.patched_bytes:,}, "
            f"whole {self.whole_bytes:,}",
            *([f"  fell back: {self.fallback}"] if self.fallback else []),
            *(f"  {stage:<10} {seconds:8.3f} s" for stage, seconds in self.stages.items()),
        ]
        return "\n".join(lines)
