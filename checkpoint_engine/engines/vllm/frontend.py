"""The plug-in's part in the process of an `LLM`: after a failed load, it takes no request until its weights are whole.

A Ray actor around an `LLM` cannot stay paused, so it would answer from mixed weights. Any other would wait for ever.
"""

from functools import wraps
from typing import Any

from checkpoint_engine.engines.vllm.contract import DISPATCHER, Description
from checkpoint_engine.errors import WorkerError

_MAY_BE_TORN = "_checkpoint_engine_may_be_torn"


def install(engine_class: Any) -> None:
    call_workers, add = engine_class.collective_rpc, engine_class.add_request

    @wraps(call_workers)
    def collective_rpc(engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == DISPATCHER:
            setattr(engine, _MAY_BE_TORN, True)
        return call_workers(engine, method, *args, **kwargs)

    @wraps(add)
    def add_request(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(engine, _MAY_BE_TORN, False):
            results = call_workers(engine, DISPATCHER, args=("checkpoint_engine_describe",))
            workers = [Description.model_validate(result) for result in results]
            if any(worker.is_torn for worker in workers):
                raise WorkerError("an update has failed halfway: ask again after a rollback or an update has succeeded")
            setattr(engine, _MAY_BE_TORN, not all(worker.holding.is_whole for worker in workers))
        return add(engine, *args, **kwargs)

    engine_class.collective_rpc, engine_class.add_request = collective_rpc, add_request
