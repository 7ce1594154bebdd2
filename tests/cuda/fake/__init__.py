"""A strict fake of CuPy, torch.cuda and NCCL, for processes that a test has started for the purpose.

It keeps the documented rules of the real ones, and does queued work as late as they may. What CUDA refuses, it
refuses with the same code. What CUDA leaves undefined, it records as a violation, which fails the test.
"""

import sys

import torch

from tests.cuda.fake import nccl, runtime, tensors, torch_cuda
from tests.cuda.fake.driver import Driver


def install(machine):
    """There is no undoing it. Returns this process's driver."""
    driver = Driver(machine)
    sys.modules["cupy"] = runtime.as_cupy(driver)
    torch_cuda.install(driver)
    tensors.install(driver)
    torch.distributed.ProcessGroupNCCL = nccl.backend_class(driver)
    return driver
