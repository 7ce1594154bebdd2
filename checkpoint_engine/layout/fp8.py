"""How an engine asks for tensors in FP8, when it cannot quantise them itself."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import PositiveInt

from checkpoint_engine.errors import MismatchError
from checkpoint_engine.layout.masks import mask_of, tensors_in


class Fp8Format(NamedTuple):
    """float8_e4m3fn, with a float32 scale for each block of the last two dimensions."""

    rows: PositiveInt
    columns: PositiveInt | None  # None for whole rows.
    suffix: str  # A weight's name plus this suffix is the name of its scales.
    powers_of_two: bool = False  # Round scales up to powers of two, or the engine would quantise again.


class Fp8Tensors(NamedTuple):
    """Some of a checkpoint's tensors, and the format that they are wanted in."""

    format: Fp8Format
    mask: str

    @classmethod
    def of(cls, format: Fp8Format, tensors: Iterable[int]) -> "Fp8Tensors":
        return cls(format, mask_of(tensors))


def formats_by_name(wanted: Iterable[Fp8Tensors], names: list[str]) -> dict[str, Fp8Format]:
    """The format of each tensor that any worker wants in FP8.

    Scales that are powers of two also suit workers that did not ask for them.
    """
    masks: dict[Fp8Format, list[str]] = {}
    for format, mask in wanted:
        masks.setdefault(format, []).append(mask)
    found: dict[str, Fp8Format] = {}
    for format, listed in sorted(masks.items(), key=lambda item: not item[0].powers_of_two):
        suitable = format, format._replace(powers_of_two=True)
        for name in map(names.__getitem__, tensors_in(listed).tolist()):
            if found.setdefault(name, format) not in suitable:
                raise MismatchError(f"the engines want {name!r} in different FP8 formats: publish to each kind apart")
    return found
