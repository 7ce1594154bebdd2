"""Tensors that say that they are on a GPU. Copies go on a stream; any other work on their data first drains it."""

from functools import partial, wraps

import torch
from torch import Tensor

from tests.cuda.fake.driver import Block

_unwrapped = torch._C.DisableTorchFunctionSubclass
# These touch no data.
_ON_THE_HOST = {
    *("__get__", "__len__", "__getitem__", "as_strided", "view", "t", "conj", "detach", "requires_grad_", "dim"),
    *("data_ptr", "storage_offset", "numel", "size", "stride", "is_contiguous", "is_conj", "is_neg"),
}


class GpuTensor(Tensor):
    driver = None
    block: Block
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.block.index)

    def __repr__(self):
        return f"GpuTensor({list(self.shape)}, {self.device})"

    def numpy(self):
        raise TypeError("can't convert a cuda tensor to numpy")

    def cpu(self):
        return torch.empty(self.shape, dtype=self.dtype).copy_(self)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "copy_":
            return _copy(*args, **kwargs or {})
        first = next(arg for arg in args if isinstance(arg, cls))
        on_host = function.__name__ in _ON_THE_HOST
        if not on_host:
            if any(isinstance(arg, Tensor) and arg.device != first.device for arg in args):
                raise RuntimeError("Expected all tensors to be on the same device")
            cls.driver.current_stream(first.device).synchronize()
            require_live(first)
        with _unwrapped():
            result = function(*args, **kwargs or {})
            if type(result) is not Tensor:
                return result
            shared = result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        return on_gpu(result, first.block if shared else Block(first.block.index))


def on_gpu(tensor, block):
    GpuTensor.driver.contexts.add(block.index)
    tensor = tensor.as_subclass(GpuTensor)
    tensor.block = block
    return tensor


def require_live(*tensors):
    if any(tensor.is_cuda and tensor.block.ended for tensor in tensors):
        GpuTensor.driver.machine.violate("GPU memory was used after it was freed or closed")


def plain(tensor):
    with _unwrapped():
        return tensor.as_subclass(Tensor)


def _copy(target, source, non_blocking=False):
    driver = GpuTensor.driver
    stream = driver.current_stream((target if target.is_cuda else source).device)
    host = target if target.is_cpu else source if source.is_cpu else None

    def work():
        require_live(target, source)
        with torch.inference_mode():
            plain(target).copy_(plain(source))

    require_live(target, source)
    if host is None:
        stream.queue.append((work, None))
    elif host.is_contiguous() and driver.is_pinned(host.data_ptr(), host.nbytes) and non_blocking:
        if host is target and (source.is_conj() or source.is_neg()):
            driver.machine.violate("torch conjugates or negates on the host without waiting for the copy")
        stream.queue.append((work, host.data_ptr()))
    else:
        stream.synchronize()
        work()
    return target


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def install(driver):
    GpuTensor.driver = driver

    def make(factory, *args, device=None, pin_memory=False, **kwargs):
        if _is_cuda(device):
            return on_gpu(factory(*args, **kwargs), Block(driver.index_of(device)))
        return factory(*args, device=device, **kwargs)

    for name in ("empty", "zeros", "ones", "full", "empty_like"):
        setattr(torch, name, partial(make, getattr(torch, name)))

    real_to = Tensor.to

    @wraps(real_to)
    def to(tensor, *args, **kwargs):
        if args and _is_cuda(args[0]):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=args[0]).copy_(tensor)
        return real_to(tensor, *args, **kwargs)

    def from_dlpack(array):
        (pointer, nbytes, _, index), offset = array.memptr
        block = driver.allocated.get(pointer) or driver.opened.get(pointer)
        if block is None or block.index != index or not array.shape[0] + offset <= nbytes <= len(block.memory):
            driver.machine.violate("an array claims memory that is not there, or not on that device")
        return on_gpu(block.memory[offset : offset + array.shape[0]].view(getattr(torch, array.dtype)), block)

    Tensor.to = to
    torch.from_dlpack = from_dlpack
