"""What a vLLM worker does around a change of its weights: it sleeps, lends memory, and derives things from them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar

from torch.nn import Module


@cache
def optional(module: str, name: str) -> Any:
    """A name in one of vLLM's modules, or None in a release that lacks it."""
    try:
        return getattr(import_module(f"vllm.{module}"), name, None)
    except ImportError:
        return None


def after_each_call(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Wrap a worker's or a core's method, if it has that. `note` gets the arguments of each call that returns."""
    if (method := getattr(owner, name, None)) is None:
        return

    @wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        note(*args, **kwargs)
        return result

    setattr(owner, name, watched)


_State = TypeVar("_State", bound="OnePerWorker")


class OnePerWorker:
    """A base for state that is made from a vLLM worker at its first use, and is then kept on that worker."""

    def __init__(self, worker: Any) -> None: ...

    @classmethod
    def of(cls: type[_State], worker: Any) -> _State:
        if (attribute := f"_checkpoint_engine_{cls.__name__.lower()}") not in vars(worker):
            setattr(worker, attribute, cls(worker))
        state: _State = getattr(worker, attribute)
        return state


class Sleep(OnePerWorker):
    """The state of a worker's weights, which vLLM does not tell. It is learnt by wrapping the worker's methods."""

    def __init__(self, worker: Any) -> None:
        self.asleep = False  # The weights have no memory.
        self.discarded = False  # A sleep has freed the weights without keeping a copy.
        after_each_call(worker, "sleep", self._slept)
        after_each_call(worker, "wake_up", self._woke)
        after_each_call(worker, "reload_weights", self._reloaded)

    def _slept(self, level: int = 1, *_: object, **__: object) -> None:
        self.asleep, self.discarded = True, self.discarded or level >= 2

    def _woke(self, tags: list[str] | None = None, *_: object, **__: object) -> None:
        self.asleep = self.asleep and bool(tags) and "weights" not in (tags or ())

    def _reloaded(self, *_: object, **__: object) -> None:
        self.discarded = False


def calling_worker() -> Any:
    """Find on the stack the worker that is loading its model, since vLLM passes it to neither loaders nor backends."""
    callers = (record.frame.f_locals.get("self") for record in inspect.stack(0))
    return next(caller for caller in callers if hasattr(type(caller), "load_model") and hasattr(caller, "model_runner"))


def draft_model(runner: Any) -> Module | None:
    if hasattr(runner, "get_draft_model"):
        draft = runner.get_draft_model()
    else:
        draft = getattr(getattr(runner, "drafter", None), "model", None)
    return draft if isinstance(draft, Module) else None


def offer_kv_cache(core: Any, offered: bool) -> None:
    """Tell a core's workers whether a load may borrow the KV cache's memory. vLLM withdraws the offer as it resumes."""
    if hasattr(core, "_set_kv_cache_reclaimable"):
        core._set_kv_cache_reclaimable(offered)


def kv_cache_lent(worker: Any) -> AbstractContextManager[object]:
    """Since 0.34 the KV cache may fill the GPU. A paused engine then gives it up while layers are repacked."""
    kv_cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    lend = kv_cache and optional("v1.worker.extensible_kv_cache", "kv_cache_lent_for_weight_update")
    if not lend:
        return nullcontext()
    model, reclaimable = worker.model_runner.get_model(), worker._kv_cache_reclaimable
    loan: AbstractContextManager[object] = lend(kv_cache, model, reclaimable=reclaimable, fail_if_short=False)
    return loan


@contextmanager
def heads_shared(draft: Module | None) -> Iterator[None]:
    """While it loads, make a draft model share the main model's head instead of its quantised copy."""
    module = "model_executor.layers.quantization.online.lm_head"
    if draft is None or (share := optional(module, "share_source_lm_heads")) is None:
        yield
        return
    share(draft)
    try:
        yield
    finally:
        optional(module, "restore_quantized_lm_heads")(draft, refresh=False)


def refresh(runner: Any, was_discarded: bool) -> None:
    """Remake or drop what a runner has derived from the weights. LoRA adapters stay, unless a sleep lost them too."""
    if (draft := draft_model(runner)) is not None and not hasattr(runner, "on_target_weights_replaced"):
        requantise = optional("model_executor.layers.quantization.online.lm_head", "refresh_quantized_lm_heads")
        if requantise:
            requantise(draft)
    for name in ["on_target_weights_replaced", "reset_encoder_cache", *["reset_lora_state"] * was_discarded]:
        getattr(runner, name, lambda: None)()
