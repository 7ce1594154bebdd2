"""Tensors of arbitrary bits, and exact comparison of them."""

import hashlib
import math

import torch

from checkpoint_engine.layout import dtypes

ALL_DTYPES = list(dtypes.CODE)
FILE_DTYPES = [dtype for dtype in ALL_DTYPES if dtype != torch.complex128]


def noise(shape, dtype=torch.float32, seed=0, finite=True):
    """Random bits. Floats are below 2 in magnitude, or without `finite` have every bit pattern, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize
    raw = torch.randint(2 if dtype == torch.bool else 256, (count,), generator=generator, dtype=torch.uint8)
    if finite and (dtype.is_floating_point or dtype.is_complex):
        width = dtype.itemsize // (1 + dtype.is_complex)
        raw[width - 1 :: width] &= 0xBF  # The exponent's highest bit.
        if width == 1:
            raw[raw == 0x80] = 0  # It is NaN in some 8-bit floats.
    return raw.view(dtype).view(shape) if count else torch.empty(shape, dtype=dtype)


def model(seed=0, count=12, shape=(64, 33), dtype=torch.bfloat16, prefix="w"):
    return {f"{prefix}{index}": noise(shape, dtype, seed * 100_003 + index) for index in range(count)}


def fingerprint(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    raw = b""
    if tensor.numel():
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        raw = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha1(raw).hexdigest()


def fingerprints(tensors):
    """Equal exactly if names, dtypes, shapes and bits are."""
    return {name: (str(t.dtype), tuple(t.shape), fingerprint(t)) for name, t in dict(tensors).items()}


def part(rank):
    return model(rank, prefix=f"r{rank}.")


class Rounded(torch.Tensor):
    """A quantised weight, whose `copy_` replaces its data."""

    takes_plain = True

    @staticmethod
    def __new__(cls, steps):
        made = torch.Tensor._make_wrapper_subclass(cls, steps.shape, dtype=torch.float32)
        made.steps = steps
        return made

    def __tensor_flatten__(self):
        return ["steps"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["steps"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is not torch.ops.aten.copy_.default:
            return cls(function(args[0].steps))
        args[0].steps = (args[1] * 100).char() if cls.takes_plain and type(args[1]) is not cls else args[1].steps
        return args[0]
