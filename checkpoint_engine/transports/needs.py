"""What a worker answers when it is shown a checkpoint."""

from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.layout.fp8 import Fp8Tensors
from checkpoint_engine.layout.wants import Want


class Needs(wire.Message):
    """What all ranks must know of a worker, for one checkpoint."""

    holds_layers: bool = False  # The worker's loader keeps a layer's tensors until it has them all.
    is_engine: bool = False  # The worker serves a model, so an update of which no worker takes anything is a mistake.
    takes_any: bool = True
    missing: tuple[str, ...] = ()  # The worker's parameters that get nothing, and keep the weights that they have.
    fills_all: bool | None = None  # Whether the update overwrites every parameter. None if the worker cannot tell.
    tied: tuple[tuple[str, str], ...] = ()  # Pairs of tensors that go to the same memory, and so must be equal.
    float16: str = ""  # A `mask_of` the tensors that the worker casts to float16 from a dtype with a wider range.
    differences: tuple[str, ...] = ()  # How the engine's config differs from the checkpoint's.
    reserve_bytes: int = 0  # The device memory that the worker's loader may need beside the ring.
    fp8: tuple[Fp8Tensors, ...] = ()  # The answer to a survey.


class Choice(NamedTuple):
    """What a worker takes of a checkpoint."""

    want: Want | None = None  # None for everything.
    needs: Needs = Needs()
    in_fragments: bytes = b""  # A `fragment_mask`. Without one, every region is assembled.
