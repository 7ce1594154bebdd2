"""TRL's trainers, with `publish` as their weight sync. Import them from here in place of `trl`.

A trainer's module is imported only when that trainer is asked for, since most of them are experimental.
"""

from importlib import import_module

import trl

from checkpoint_engine.integrations import require_release

require_release("trl", trl.__version__)

from checkpoint_engine.integrations.trl.hooks import (  # noqa: E402
    AsyncHooks,
    GenerationHooks,
    OnlineDPOHooks,
    subclass_with,
)

# For each trainer: the module that TRL exports it from, and the hooks that replace its weight sync.
_TRAINERS = {
    "AsyncDistillationTrainer": ("trl.experimental.async_distillation", AsyncHooks),
    "AsyncGRPOTrainer": ("trl", AsyncHooks),
    "DistillationTrainer": ("trl", GenerationHooks),
    "GMPOTrainer": ("trl.experimental.gmpo", GenerationHooks),
    "GOLDTrainer": ("trl.experimental.gold", GenerationHooks),
    "GRPOTrainer": ("trl", GenerationHooks),
    "IWOPDTrainer": ("trl.experimental.iw_opd", GenerationHooks),
    "OnlineDPOTrainer": ("trl.experimental.online_dpo", OnlineDPOHooks),
    "RLOOTrainer": ("trl", GenerationHooks),
    "SDFTTrainer": ("trl.experimental.sdft", GenerationHooks),
    "SDPOTrainer": ("trl.experimental.sdpo", GenerationHooks),
    "ServerDistillationTrainer": ("trl.experimental.server_distillation", GenerationHooks),
}
__all__ = list(_TRAINERS)


def __getattr__(name: str) -> type:
    if name not in _TRAINERS:
        raise AttributeError(f"{__name__} has no {name!r}. Its trainers are {', '.join(_TRAINERS)}.")
    module, hooks = _TRAINERS[name]
    trainer = globals()[name] = subclass_with(hooks, getattr(import_module(module), name), __name__)
    return trainer
