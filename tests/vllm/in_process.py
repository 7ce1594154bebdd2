"""vLLM's real models and loaders in this process, which poses as any one worker of a parallel engine."""

import atexit
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch

from checkpoint_engine.worker import VllmColocateWorkerExtension
from tests.vllm import kernels
from tests.vllm.inspector import fingerprints_in_use
from tests.vllm.servers import ENV

CPU = torch.device("cpu")


def import_vllm():
    """It starts no thread, so the process may still fork."""
    os.environ.update(ENV)
    import_module("vllm.v1.worker.cpu.shm")  # It stands in for what torch has only with an accelerator.
    kernels.install()
    for name in ("engine.arg_utils", "model_executor.model_loader", "model_executor.models.qwen3_moe"):
        import_module(f"vllm.{name}")


@cache
def _start():
    import_vllm()
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel, parallel_state

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel(1, 1)
    return parallel_state


def _on_meta(config):
    from vllm.model_executor.layers.fused_moe import expert_map_manager
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    def real_map(*args, **options):
        """Loaders look up in it which experts are theirs."""
        with CPU:
            return make_map(*args, **options)

    make_map = expert_map_manager.determine_expert_map
    with (
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        patch.object(expert_map_manager, "determine_expert_map", real_map),
    ):
        model = initialize_model(config)
        record_metadata_for_reloading(model)
    return model


class Worker(VllmColocateWorkerExtension):
    """Worker number `rank` of an engine that is split `tp` or `pp` ways, with its model loaded by vLLM."""

    def __init__(self, folder, rank=0, tp=1, pp=1, load="auto", **arguments):
        self._state, self._places = _start(), {"_TP": (rank % tp, tp), "_EP": (rank % tp, tp), "_PP": (rank // tp, pp)}
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.model_loader import get_model

        self.rank, self.device, self.model_runner = 0, CPU, SimpleNamespace(get_model=lambda: self.model)
        self.vllm_config = EngineArgs(
            str(folder),
            load_format="dummy" if load == "meta" else load,
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=256,
            compilation_config={"custom_ops": ["none"]},
            **arguments,
        ).create_engine_config()
        # A real worker has a process to itself. Here, all would share their rotary embeddings' tables.
        import_module("vllm.model_executor.layers.rotary_embedding")._ROPE_DICT.clear()
        with self.posing():
            self.model = _on_meta(self.vllm_config) if load == "meta" else get_model(vllm_config=self.vllm_config)

    @contextmanager
    def posing(self):
        from vllm.config import set_current_vllm_config

        with ExitStack() as stack:
            alone = self._state._TP
            for name, (rank, size) in self._places.items():
                group = object.__new__(type(alone))
                vars(group).update(vars(alone), rank=rank, rank_in_group=rank, world_size=size, ranks=[*range(size)])
                stack.enter_context(patch.object(self._state, name, group))
            stack.enter_context(set_current_vllm_config(self.vllm_config))
            yield

    def req_func(self, paths):
        addresses = {str(number): paths[0][1] for number in range(self.vllm_config.parallel_config.world_size)}
        with self.posing():
            self.update_weights_from_ipc(addresses)

    def sleep(self, level=1):
        for parameter in self.model.parameters() if level == 2 else ():
            parameter.data.zero_()

    def wake_up(self, tags=None):
        pass

    def weights(self):
        return fingerprints_in_use(self.model)
