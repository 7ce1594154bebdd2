"""Copy a caller's tensors into an arena."""

import ctypes

import torch
from torch import Tensor

from checkpoint_engine.devices.interface import PLAIN_TENSORS, Stream
from checkpoint_engine.layout import dtypes
from checkpoint_engine.sources.computed import Computed, read, tiles
from checkpoint_engine.sources.stored import Progress
from checkpoint_engine.sources.tensors import TensorSource, address_of

BLOCK_BYTES = 64 << 20
"""Larger tensors on a GPU are copied in blocks of rows, to bound what a cast allocates and how long a copy lasts."""
_SMALL_BYTES = 1 << 16  # Below this, making a view to copy into costs more than the copy.


def copy_tensors(source: TensorSource, memory: Tensor, stream: Stream, progress: Progress) -> None:
    """Copy the tensors that `source` holds to their offsets in `memory`. They have arrived when it returns.

    The loop is written for models with a great many tensors.
    """
    memmove, base, torch_dtypes = ctypes.memmove, memory.data_ptr(), dtypes.TORCH
    try:
        with torch.no_grad():
            for name, kind, offset, tensor in source.rows():
                if not (nbytes := tensor.nbytes):
                    continue
                address, dtype = address_of(name, tensor), torch_dtypes[kind.dtype]
                if (
                    address
                    and nbytes < _SMALL_BYTES
                    and tensor.dtype is dtype
                    and tensor.is_cpu
                    and tensor.is_contiguous()
                    and not (tensor.is_conj() or tensor.is_neg())
                ):
                    memmove(base + offset, address, nbytes)
                    continue
                target = memory[offset : offset + tensor.numel() * dtype.itemsize].view(dtype).view(tensor.shape)
                if isinstance(tensor, Computed):
                    for tile in tiles(tensor):
                        with stream.current():
                            stream.copy(target[tile.slices], read(tensor, tile))
                        progress(tile.numel * dtype.itemsize)
                    continue
                blocks = [(target, tensor)]
                if nbytes > BLOCK_BYTES and not tensor.is_cpu and type(tensor) in PLAIN_TENSORS:
                    rows = max(1, len(tensor) * BLOCK_BYTES // nbytes)
                    blocks = list(zip(target.split(rows), tensor.split(rows), strict=True))
                for into, block in blocks:
                    stream.copy(into, block)
                    progress(block.nbytes)
    finally:
        stream.finish()
