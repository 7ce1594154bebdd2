"""What a caller can ask of registering, under the names of `register_checkpoint`'s arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.layout import dtypes

Rename = Callable[[str], str | None] | Mapping[str, str | None]


@dataclass(frozen=True)
class Options:
    """The options of one registration, checked. `ParameterServer.register_checkpoint` explains each."""

    use_shared_memory_pool: bool = False
    use_inplace_pin_memory: bool = True
    unlink_files: bool = False
    replicated: bool = False
    dtype: torch.dtype | None = None
    rename: Rename | None = None
    base: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and (self.dtype not in dtypes.CODE or not self.dtype.is_floating_point):
            raise UsageError(f"dtype must be a floating-point torch.dtype, not {self.dtype!r}")
        if not isinstance(self.base, str | None):
            raise UsageError(f"base must be the name of a checkpoint, not {self.base!r}")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"there is no option {unknown[0]}=; the options of registering are {', '.join(known)}")
        return cls(**given)

    @property
    def in_place(self) -> bool:
        return self.use_inplace_pin_memory and not self.use_shared_memory_pool

    def final_name(self, name: str) -> str | None:
        """None if the tensor is dropped."""
        if self.rename is None:
            return name
        final = self.rename.get(name, name) if isinstance(self.rename, Mapping) else self.rename(name)
        if not isinstance(final, str | None):
            raise SourceError(f"rename turned {name!r} into {final!r}; it must give a string, or None to drop it")
        return final
