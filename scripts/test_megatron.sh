#!/usr/bin/env bash
# Test this checkout against real Megatron and torchtitan, on the CPU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

HF_HUB_OFFLINE=1 scripts/with_megatron.sh python -m pytest -o addopts=--strict-markers -o testpaths=tests/megatron \
    --disable-plugin-autoload -p pytest_timeout --timeout 900 --disable-warnings "$@"
