"""Stands for `torch_memory_saver`, which needs CUDA. Weights that it releases without a backup come back as zeros."""

import gc
from contextlib import nullcontext

import torch

configure_subprocess = nullcontext


class _Saver:
    enabled = False
    _has_backup = False

    def region(self, tag, enable_cpu_backup=False):
        self.enabled, self._has_backup = True, self._has_backup or enable_cpu_backup
        return nullcontext()

    def disable(self):
        return nullcontext()

    def pause(self, tag):
        if tag == "weights" and not self._has_backup:
            gc.unfreeze()
            for found in gc.get_objects():
                if issubclass(type(found), torch.nn.Parameter):
                    found.data.zero_()

    def resume(self, tag):
        pass


torch_memory_saver = _Saver()
