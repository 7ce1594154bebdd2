"""A name that launch scripts written for Moonshot AI's package import."""

from typing import Any, TypeAlias

MemoryBufferMetaList: TypeAlias = Any
"""A value of the dict that `get_metas` returns. Here those are plain data, and their keys are not ranks."""
