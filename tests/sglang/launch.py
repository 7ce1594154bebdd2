"""Start real SGLang servers on the CPU: one for each line of standard input, forked after the long imports.

The official wheels are for GPUs, so a few things are bridged here. None of them changes SGLang's loaders.
"""

import multiprocessing
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

from tests.sglang import hicache_kernels, lora_kernels, memory_saver
from tests.sglang import kernels as gpu_kernels
from tests.support.actors import wait_until
from tests.support.forking import fork_servers


class _NoKernels(ModuleType):
    """Stands for `sgl_kernel`, whose functions SGLang imports even where it runs plain torch."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args, **kwargs):
            raise NotImplementedError(f"sgl_kernel.{name}")

        return absent


def make_importable():
    kernels = sys.modules["sgl_kernel"] = _NoKernels("sgl_kernel")
    kernels.__spec__ = ModuleSpec("sgl_kernel", None)
    kernels.copy_all_layer_kv_cache_cpu = lambda *args: None  # A server with a draft model warms it up.
    sys.modules["torch_memory_saver"] = memory_saver
    torch.cpu._is_amx_tile_supported = lambda: False  # The same choice of kernels on every machine.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None  # SGLang would spawn, and import all again.


def _choose_latent_attention():
    """Plain torch's attention fails on the expanded form, which SGLang would choose for a prompt."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)


def _let_replicas_of_attention_idle():
    """A replica with no request runs a batch of padding, whose length plain torch's attention does not give."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1


def _let_draft_models_start():
    """They cannot generate without kernels, but they can be loaded."""
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    DraftBackendFactory.create_draft_extend_backend = lambda self: None


def _compile_grammars_until_paused():
    """A request's regex is the name of a file that appears when its compiling begins. That fails at the next pause."""
    from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend, InvalidGrammarObject
    from sglang.srt.constrained.grammar_manager import GrammarManager

    def start(manager, scheduler, original=GrammarManager.__init__):
        def compile_regex(path):
            Path(path).touch()
            wait_until(lambda: scheduler.pause_state.paused)
            return InvalidGrammarObject("compiled in the pause")

        original(manager, scheduler)
        manager.grammar_backend = BaseGrammarBackend()
        manager.grammar_backend.dispatch_regex = compile_regex

    GrammarManager.__init__ = start


def _unload_plugin():
    """Call it in a server's workers. With `--use-ray`, SGLang loads no plug-in in them."""
    if os.environ.get("WORKERS_LACK_PLUGIN"):
        sys.modules.pop("checkpoint_engine.engines.sglang.scheduler", None)


def bridge():
    make_importable()
    import sglang.srt.entrypoints.http_server
    import sglang.srt.models.registry  # noqa: F401

    _choose_latent_attention()
    _let_replicas_of_attention_idle()
    _let_draft_models_start()
    _compile_grammars_until_paused()
    hicache_kernels.install()
    lora_kernels.install()
    os.register_at_fork(after_in_child=gpu_kernels.install)
    os.register_at_fork(after_in_child=_unload_plugin)


if __name__ == "__main__":
    bridge()
    fork_servers("sglang.launch_server")
