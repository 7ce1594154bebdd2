"""The first stage of the pipeline: a rank copies its pieces of a step into the ring."""

from typing import Protocol

from torch import Tensor

from checkpoint_engine.devices.interface import Stream
from checkpoint_engine.devices.tensors import Typed
from checkpoint_engine.layout.copies import RING, Bases, views
from checkpoint_engine.layout.plan import Plan
from checkpoint_engine.sources.memory.forms import Forms
from checkpoint_engine.sources.memory.read_program import ReadProgram, Reads
from checkpoint_engine.sources.memory.tensors import TensorSource


class CopyIn(Protocol):
    def __call__(self, step: int, stream: Stream) -> None: ...


def from_segments(plan: Plan, segments: Bases, ring: Tensor) -> CopyIn:
    return lambda step, stream: stream.copy_all(views(plan.steps[step].reads, segments, {RING: ring}))


def read_program(plan: Plan, forms: Forms) -> ReadProgram:
    """What copies a rank's fragments straight from a caller's tensors of these forms, with a batch for each step."""
    return ReadProgram(forms, Reads.of_boxes(forms, *plan.own))


def from_tensors(program: ReadProgram, source: TensorSource, ring: Tensor) -> CopyIn:
    typed = Typed(ring)
    return lambda step, stream: program.run(step, source, typed, stream)
