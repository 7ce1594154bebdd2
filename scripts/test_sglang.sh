#!/usr/bin/env bash
# Test this checkout against real SGLang servers, on the CPU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/with_sglang.sh python -m pytest -o addopts=--strict-markers -o testpaths=tests/sglang --timeout 900 "$@"
