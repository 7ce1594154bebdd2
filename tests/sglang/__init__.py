"""Tests against real SGLang servers on the CPU. `scripts/test_sglang.sh` runs them."""

import torch

if torch.version.cuda is None:  # Then torchvision's library does not load, and its import fails without these.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
