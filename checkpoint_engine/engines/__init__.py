"""Inference engines: clients for `publish` and `update`, and what runs in vLLM's workers."""

from checkpoint_engine.engines.sglang_client import SglangEngine
from checkpoint_engine.engines.vllm_client import VllmEngine

__all__ = ["SglangEngine", "VllmEngine"]
