"""What an engine says of the tensors that it keeps in FP8 and cannot quantise for itself."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import PositiveInt

from checkpoint_engine.errors import MismatchError


class Fp8Format(NamedTuple):
    """float8_e4m3fn, with a float32 scale for each block of the last two dimensions."""

    rows: PositiveInt
    columns: PositiveInt | None  # None for whole rows.
    suffix: str  # Added to a weight's name, it gives that of its scales.


class Fp8Tensors(NamedTuple):
    """Some of a checkpoint's tensors, and the format that they are wanted in."""

    format: Fp8Format
    mask: str  # In hex, a bit for each tensor's number: every worker of a large model names tens of thousands.

    @classmethod
    def of(cls, format: Fp8Format, tensors: Iterable[int]) -> "Fp8Tensors":
        return cls(format, f"{sum(1 << tensor for tensor in set(tensors)):x}")


def formats_by_name(wanted: Iterable[Fp8Tensors], names: list[str]) -> dict[str, Fp8Format]:
    """All that any worker wants."""
    masks: dict[Fp8Format, int] = {}
    for format, mask in wanted:
        masks[format] = masks.get(format, 0) | int(mask, 16)
    found: dict[str, Fp8Format] = {}
    for format, bits in masks.items():
        for name, bit in zip(names, reversed(f"{bits:b}"), strict=False):
            if bit == "1" and found.setdefault(name, format) != format:
                raise MismatchError(f"the engines want {name!r} in different FP8 formats: publish to each kind apart")
    return found
