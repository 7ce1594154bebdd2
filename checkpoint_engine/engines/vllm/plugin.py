"""The `vllm.general_plugins` entry point, which runs in every process of vLLM.

It registers the native backend and the load format, lets any worker be called as if it had been started with the
extension, and installs its parts in the engine core and in an `LLM`'s own process.
"""

from typing import Any

from checkpoint_engine.engines.contract import release_numbers
from checkpoint_engine.engines.vllm import core, frontend, replicas, start
from checkpoint_engine.engines.vllm.contract import BACKEND, DISPATCHER, NEWEST_TESTED
from checkpoint_engine.engines.vllm.releases import lifecycle
from checkpoint_engine.engines.vllm.worker import VllmColocateWorkerExtension, watch


def install() -> None:
    import vllm

    if factory := lifecycle.optional("distributed.weight_transfer", "WeightTransferEngineFactory"):
        factory.register_engine(BACKEND, "checkpoint_engine.engines.vllm.backend", "Backend")
    wrapper = lifecycle.optional("v1.worker.worker_base", "WorkerWrapperBase")
    if wrapper is None or hasattr(wrapper, DISPATCHER):
        return
    init_device = wrapper.init_device

    def watch_and_init_device(self: Any) -> Any:
        watch(self.worker)
        return init_device(self)

    wrapper.init_device = watch_and_init_device
    setattr(wrapper, DISPATCHER, _dispatch)
    if engine_class := lifecycle.optional("v1.engine.llm_engine", "LLMEngine"):
        frontend.install(engine_class)
    core_class = lifecycle.optional("v1.engine.core", "EngineCore")
    if core_class and release_numbers(vllm.__version__) <= NEWEST_TESTED:
        core.install(core_class)
    if core_class and hasattr(core_class, "pause_scheduler"):  # Otherwise vLLM says that it lacks this load format.
        from checkpoint_engine.engines.vllm.load_format import ModelLoader

        lifecycle.optional("model_executor.model_loader", "register_model_loader")(BACKEND)(ModelLoader)
        replicas.install(lifecycle.optional("engine.arg_utils", "EngineArgs"))
        start.install(core_class)


def _dispatch(wrapper: Any, method: str, *args: object) -> object:
    """Call one of the extension's methods on the worker. A subclass that the worker was started with comes first."""
    worker = wrapper.worker
    owner = type(worker) if isinstance(worker, VllmColocateWorkerExtension) else VllmColocateWorkerExtension
    return getattr(owner, method)(worker, *args)
