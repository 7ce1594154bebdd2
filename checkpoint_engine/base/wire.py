"""How data crosses between processes: JSON models and raw arrays, never pickles."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from checkpoint_engine.errors import ProtocolError

PROTOCOL = 4
MAX_MESSAGE_BYTES = 1 << 30

Ints = NDArray[np.int64]
T = TypeVar("T")


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


M = TypeVar("M", bound=Message)


def decode(expected: "TypeAdapter[T] | type[M]", data: bytes | str) -> T | M:
    try:
        if isinstance(expected, TypeAdapter):
            return expected.validate_json(data)
        return expected.model_validate_json(data)
    except ValidationError as error:
        # The input stays out of the text: it may hold a secret.
        raise ProtocolError(f"malformed message: {error.errors(include_input=False)[0]['msg']}") from None


def pack(header: Message, **columns: Any) -> bytes:
    """One blob of a header and integer arrays."""
    arrays: dict[str, NDArray[Any]] = {name: np.ascontiguousarray(column, np.int64) for name, column in columns.items()}
    return safetensors.numpy.save({"header": np.frombuffer(header.encode(), np.uint8), **arrays})


def unpack(blob: bytes, header_type: type[M], **ndims: int) -> tuple[M, Mapping[str, Ints]]:
    """The reverse of `pack`. The named columns must have the given numbers of dimensions, and one length."""
    try:
        arrays = safetensors.numpy.load(blob)
        header = arrays.pop("header").tobytes()
    except Exception as error:
        raise ProtocolError(f"malformed table: {error!r}") from None
    found = {name: array.ndim if array.dtype == np.int64 else None for name, array in arrays.items()}
    if found != ndims or len({len(arrays[name]) for name in ndims}) > 1:
        raise ProtocolError("malformed table: wrong columns")
    return decode(header_type, header), arrays


def digest(*parts: bytes | str) -> str:
    """A key for caches and comparisons."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()
