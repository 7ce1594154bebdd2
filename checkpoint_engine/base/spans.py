"""When each stage worked on each bucket, and that as a Chrome trace."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_THREADS = {"copy_in": "copy in", "network": "broadcast", "assembly": "assemble", "load": "load"}


class Span(NamedTuple):
    stage: str
    step: int | None  # None for a stage that has no buckets.
    start: float
    end: float


def write_trace(path: str | os.PathLike[str], spans: Mapping[int, Sequence[Span]]) -> None:
    """A process for each rank, and in it a thread for each stage of the pipeline and one for the rest."""
    threads = {stage: number for number, stage in enumerate(_THREADS, 1)}
    events: list[dict[str, object]] = []
    for rank, of_rank in spans.items():
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        for number, name in enumerate(["update", *_THREADS.values()]):
            events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": number, "args": {"name": name}})
        for stage, step, start, end in of_rank:
            name = stage if step is None else f"{_THREADS[stage]} {step + 1}"
            where = {"pid": rank, "tid": threads.get(stage, 0), "cat": stage}
            events.append({"ph": "X", "name": name, **where, "ts": start * 1e6, "dur": (end - start) * 1e6})
    Path(path).expanduser().write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
