"""What a test can ask of the CUDA stub, about the process that asks. README.md says what the stub is."""

import ctypes
import os
from collections import Counter

import pytest

ACTIVE = "CUDA_STUB_FOLDER" in os.environ
GPU_IDS = [f"GPU-{'-'.join(digit * length for length in (8, 4, 4, 4, 12))}" for digit in "ab"]

required = pytest.mark.skipif(not ACTIVE, reason="needs the CUDA stub: run it by scripts/cuda_stub.sh")


def _library():
    return ctypes.CDLL("libcudastub.so")


def take_counts(state=None):
    """What has been counted since the last call, under the names in README.md. It can be sent to an actor."""
    take = _library().stubTakeCounts
    take.restype = ctypes.c_char_p
    return Counter({name: int(amount) for name, amount in (item.split("=") for item in take().decode().split())})


def contexts():
    """The devices that have a context. On a GPU each costs hundreds of megabytes."""
    bits = _library().stubContexts()
    return {index for index in range(bits.bit_length()) if bits >> index & 1}


def communicators():
    return _library().stubCommunicators()


def fail_network(failed=True):
    """Have every communicator report an asynchronous error. As in NCCL, its kernels go on waiting."""
    _library().stubFailNetwork(failed)
