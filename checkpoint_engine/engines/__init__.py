"""Inference engines: clients for `publish` and `update`, and what runs in their workers."""

from checkpoint_engine.engines.sglang.client import SglangEngine
from checkpoint_engine.engines.vllm.client import VllmEngine

__all__ = ["SglangEngine", "VllmEngine"]
