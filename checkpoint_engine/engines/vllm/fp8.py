"""Which tensors a vLLM worker needs in FP8."""

from collections.abc import Sequence
from typing import Any

from checkpoint_engine.engines.tracing.dry_run import Offered
from checkpoint_engine.engines.tracing.fp8 import fp8_tensors
from checkpoint_engine.engines.vllm.releases.lifecycle import optional
from checkpoint_engine.engines.vllm.releases.reloaders import Reloader
from checkpoint_engine.layout.fp8 import Fp8Tensors


def survey(reloader: Reloader, model_config: Any, offered: Sequence[Offered]) -> tuple[Fp8Tensors, ...]:
    def block_of(name: str) -> Sequence[int] | None:
        return getattr(reloader.layers[name], "weight_block_size", None)

    requantises = optional("utils.deep_gemm", "is_deep_gemm_e8m0_used")
    return fp8_tensors(reloader, offered, model_config, block_of, bool(requantises and requantises()))
