"""The plug-in's part in the process of an `LLM`: after a failed load, it takes no request until its weights are whole.

A Ray actor around an `LLM` cannot stay paused, so it would answer from mixed weights. Any other would wait for ever.
"""

from functools import wraps
from typing import Any

from checkpoint_engine.engines.vllm.contract import DISPATCHER, LOAD_UNPAUSED, Description
from checkpoint_engine.errors import WorkerError
from checkpoint_engine.update.address import Address

_LOAD_FAILED = "_checkpoint_engine_load_failed"


def install(engine_class: Any) -> None:
    call_workers, add = engine_class.collective_rpc, engine_class.add_request

    @wraps(call_workers)
    def collective_rpc(engine: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        if method != DISPATCHER or not _is_load(*args):
            return call_workers(engine, method, timeout, args, kwargs)
        setattr(engine, _LOAD_FAILED, True)
        results = call_workers(engine, method, timeout, args, kwargs)
        setattr(engine, _LOAD_FAILED, any("error" in result for result in results))
        return results

    @wraps(add)
    def add_request(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(engine, _LOAD_FAILED, False):
            described = engine.collective_rpc(DISPATCHER, args=("checkpoint_engine_describe",))
            if not all(Description.model_validate(worker).holding.is_whole for worker in described):
                raise WorkerError("an update has failed halfway: ask again after a rollback or an update has succeeded")
            setattr(engine, _LOAD_FAILED, False)
        return add(engine, *args, **kwargs)

    engine_class.collective_rpc, engine_class.add_request = collective_rpc, add_request


def _is_load(method: str, *args: Any) -> bool:
    addresses = dict(args[-1]).values() if method in ("update_weights_from_ipc", LOAD_UNPAUSED) else ()
    return any(Address.parse(address).operation in ("load", "restore") for address in addresses)
