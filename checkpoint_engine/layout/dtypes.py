"""Dtypes by their safetensors names. A dtype's position in the table is its code on the wire."""

import numpy as np
import torch
from numpy.typing import NDArray

_TABLE = (
    ("BOOL", "bool", 1),
    ("U8", "uint8", 1),
    ("I8", "int8", 1),
    ("I16", "int16", 2),
    ("U16", "uint16", 2),
    ("F16", "float16", 2),
    ("BF16", "bfloat16", 2),
    ("I32", "int32", 4),
    ("U32", "uint32", 4),
    ("F32", "float32", 4),
    ("I64", "int64", 8),
    ("U64", "uint64", 8),
    ("F64", "float64", 8),
    ("C64", "complex64", 8),
    ("F8_E4M3", "float8_e4m3fn", 1),
    ("F8_E5M2", "float8_e5m2", 1),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    ("F8_E8M0", "float8_e8m0fnu", 1),
    ("F4", "float4_e2m1fn_x2", 1),  # torch counts pairs of values, safetensors single ones.
    ("C128", "complex128", 16),  # In memory only: safetensors has no such dtype.
)

NAMES = tuple(name for name, _, _ in _TABLE)
ITEMSIZE = np.array([size for _, _, size in _TABLE], np.int64)
# Older releases of torch lack some of these dtypes.
TORCH: dict[int, torch.dtype] = {
    code: getattr(torch, name) for code, (_, name, _) in enumerate(_TABLE) if hasattr(torch, name)
}
CODE = {dtype: code for code, dtype in TORCH.items()}
CODE_BY_NAME = {NAMES[code]: code for code in TORCH}


def any_fp8(codes: NDArray[np.int64]) -> bool:
    return any(NAMES[code].startswith("F8") for code in np.unique(codes).tolist())


def is_wide(dtype: torch.dtype) -> bool:
    """Whether it is a float of 16 bits or more."""
    return dtype.is_floating_point and dtype.itemsize > 1


def cast(dtype: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """The dtype that a tensor has after `dtype=`.

    Floats of 8 bits or fewer are not cast, since they mean nothing without their scales.
    """
    return wanted if wanted is not None and is_wide(dtype) else dtype
