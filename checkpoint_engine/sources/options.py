"""The options of registering a checkpoint, under the names of `register_checkpoint`'s arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.layout import dtypes

Rename = Callable[[str], str | None] | Mapping[str, str | None]
Cast = torch.dtype | Callable[[str], torch.dtype | None]


@dataclass(frozen=True)
class Options:
    """The options of one registration, checked. `ParameterServer.register_checkpoint` explains each."""

    use_shared_memory_pool: bool = False
    use_inplace_pin_memory: bool = True
    unlink_files: bool = False
    replicated: bool = False
    dtype: Cast | None = None
    rename: Rename | None = None
    base: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type) or not (callable(self.dtype) or _is_cast(self.dtype)):
            raise UsageError(f"dtype must be a floating-point torch.dtype or a function, not {self.dtype!r}")
        if not (callable(self.rename) or isinstance(self.rename, Mapping | None)):
            raise UsageError(f"rename must be a function or a dict from old names to new ones, not {self.rename!r}")
        if not isinstance(self.base, str | None):
            raise UsageError(f"base must be the name of a checkpoint, not {self.base!r}")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(
                f"there is no option {unknown[0]}=; the options of registering are {', '.join(known)}. "
                "An engine's own, such as pause= and wake=, go to VllmEngine or SglangEngine"
            )
        return cls(**given)

    @property
    def in_place(self) -> bool:
        return self.use_inplace_pin_memory and not self.use_shared_memory_pool

    def final_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which a tensor is delivered. `name` is its name after `rename=`."""
        if not callable(self.dtype):
            return dtypes.cast(dtype, self.dtype)
        if not _is_cast(wanted := self.dtype(name)):
            raise UsageError(f"dtype= gave {wanted!r} for {name!r}; it must give a floating-point torch.dtype, or None")
        return dtypes.cast(dtype, wanted)

    def final_name(self, name: str) -> str | None:
        """A tensor's name after `rename=`, or None if it is dropped."""
        if self.rename is None:
            return name
        final = self.rename.get(name, name) if isinstance(self.rename, Mapping) else self.rename(name)
        if not isinstance(final, str | None):
            raise SourceError(f"rename turned {name!r} into {final!r}; it must give a string, or None to drop it")
        return final


def _is_cast(dtype: object) -> bool:
    return dtype is None or (isinstance(dtype, torch.dtype) and dtype in dtypes.CODE and dtype.is_floating_point)
