"""Tests against real SGLang servers on the CPU. `scripts/test_sglang.sh` runs them."""
