"""The plug-in's part in the process of an `LLM`: it takes no request while its weights are torn or absent.

A Ray actor around an `LLM` cannot stay paused, so it would answer from mixed weights. Any other `LLM` would hang.
"""

from functools import wraps
from typing import Any

from checkpoint_engine.engines.vllm.contract import DISPATCHER, Description, is_started_by_us
from checkpoint_engine.errors import WorkerError

_IS_IN_DOUBT = "_checkpoint_engine_is_in_doubt"  # Whether the workers must be asked before the next request.


def install(engine_class: Any) -> None:
    call_workers, add, fall_asleep = engine_class.collective_rpc, engine_class.add_request, engine_class.sleep

    @wraps(call_workers)
    def collective_rpc(engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == DISPATCHER:
            setattr(engine, _IS_IN_DOUBT, True)
        return call_workers(engine, method, *args, **kwargs)

    @wraps(fall_asleep)
    def sleep(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if is_started_by_us(engine.vllm_config):
            setattr(engine, _IS_IN_DOUBT, True)
        return fall_asleep(engine, *args, **kwargs)

    @wraps(add)
    def add_request(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(engine, _IS_IN_DOUBT, is_started_by_us(engine.vllm_config)):
            results = call_workers(engine, DISPATCHER, args=("checkpoint_engine_describe",))
            workers = [Description.model_validate(result) for result in results]
            if any(worker.is_torn for worker in workers):
                raise WorkerError("an update has failed halfway: ask again after a rollback or an update has succeeded")
            if any(worker.is_empty for worker in workers):
                raise WorkerError("the engine has no weights: ask again after an update has succeeded")
            setattr(engine, _IS_IN_DOUBT, not all(worker.holding.is_whole for worker in workers))
        return add(engine, *args, **kwargs)

    engine_class.collective_rpc, engine_class.add_request, engine_class.sleep = collective_rpc, add_request, sleep
