"""Runs as each Python process over the stub starts. It points CuPy at the stub, and stands in for torch's kernels."""

import ctypes
import importlib.machinery
import mmap
import os
import struct
import sys
import warnings
from pathlib import Path

# These are repeated on the host. Any other operation that launches a kernel raises.
OPERATIONS = """
    __rshift__ abs add add_ amax aminmax arange bitwise_and bitwise_or bitwise_xor cat clamp copy_ div eq fill_
    floor_divide _foreach_copy_ index index_add_ _index_put_impl_ index_select maximum mul mul_ ne reciprocal sum
"""


def redirect_cupy(module):
    """CuPy has the CUDA runtime linked in, so each function of that is overwritten with a jump to the stub's."""
    stub, libc, path = ctypes.CDLL("libcudastub.so"), ctypes.CDLL(None), os.path.realpath(module.__spec__.origin)
    mappings = Path("/proc/self/maps").read_text().splitlines()
    base = min(int(line.split("-")[0], 16) for line in mappings if line.endswith(path))
    for name, offset in map(str.split, Path(__file__).with_name("cupy_runtime.txt").read_text().splitlines()):
        address, target = base + int(offset, 16), ctypes.cast(stub[name], ctypes.c_void_p).value
        jump = b"\x49\xbb" + struct.pack("Q", target) + b"\x41\xff\xe3"  # mov r11, target; jmp r11
        anything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        libc.mprotect(ctypes.c_void_p(address & -mmap.PAGESIZE), address % mmap.PAGESIZE + len(jump), anything)
        ctypes.memmove(address, jump, len(jump))


def emulate_kernels(torch):
    """Torch's own CUDA code runs first, with its checks, allocations and copies. Only a kernel's work is redone."""
    from torch.utils._pytree import tree_leaves, tree_map

    stub = ctypes.CDLL("libcudastub.so")
    stub.stubSwapLaunches.argtypes, stub.stubSwapLaunches.restype = [ctypes.c_long], ctypes.c_long

    def on_host(value):
        """The same memory as a CPU tensor, once the work that is queued before the kernel is done."""
        if not isinstance(value, torch.Tensor) or not value.is_cuda:
            return value
        with torch.cuda.device(value.device):
            stub.stubDrain(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        storage = value.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        tensor = torch.empty(0, dtype=value.dtype, device="cpu")
        tensor.set_(same, value.storage_offset(), value.shape, value.stride())
        torch._C._set_conj(tensor, value.is_conj())
        torch._C._set_neg(tensor, value.is_neg())
        return tensor

    def emulating(operation):
        real = torch.library.get_kernel(operation, "CUDA")
        takes_tensor = [str(argument.type) == "Tensor" for argument in operation._schema.arguments]

        def kernel(keys, *given, **kwargs):
            # A number that stands for a tensor reaches Python unwrapped.
            args = [
                torch.tensor(value, device="cpu") if wanted and not isinstance(value, torch.Tensor) else value
                for value, wanted in zip(given, takes_tensor, strict=False)
            ]
            outer = stub.stubSwapLaunches(0)
            try:
                result = real.call_boxed(keys, *args, **kwargs)
            finally:
                launched = stub.stubSwapLaunches(outer)
            if launched and result is None:  # It works in place, on lists of tensors.
                operation(*tree_map(on_host, args), **tree_map(on_host, kwargs))
            elif launched:
                outputs = tree_leaves(tree_map(on_host, result))
                computed = operation(*tree_map(on_host, args), **tree_map(on_host, kwargs))
                for output, values in zip(outputs, tree_leaves(computed), strict=True):
                    if output.data_ptr() != values.data_ptr():
                        output.copy_(values)
            return result

        return kernel

    library = torch._cuda_stub_kernels = torch.library.Library("aten", "IMPL")  # They last as long as it does.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are being replaced.
        # cuBLAS does not start over the stub, so a product is computed on the host alone.
        library.impl("mm", lambda left, right: (on_host(left) @ on_host(right)).to(left.device), "CUDA")
        for name in OPERATIONS.split():
            packet = getattr(torch.ops.aten, name)
            for operation in (getattr(packet, overload) for overload in packet.overloads()):
                if operation is torch.ops.aten.copy_.default or has_cuda_kernel(torch, operation):
                    library.impl(operation, emulating(operation), "CUDA", with_keyset=True)


def has_cuda_kernel(torch, operation):
    name = operation.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")


class Patcher:
    """An import hook that patches CuPy's runtime before it is initialised, and torch afterwards."""

    def find_spec(self, name, path, target=None):
        if name not in ("torch", "cupy_backends.cuda.api.runtime"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            if name == "torch":
                execute(module)
                emulate_kernels(module)
            else:
                redirect_cupy(module)
                execute(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Patcher())
