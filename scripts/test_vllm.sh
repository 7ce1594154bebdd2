#!/usr/bin/env bash
# Test this checkout against real vLLM, on the CPU. Arguments go to pytest.
# With none, it leaves out the exhaustive cases and tests other releases too, as CI does.
set -euo pipefail
cd "$(dirname "$0")/.."

pytest=(scripts/with_vllm.sh python -m pytest -o addopts=--strict-markers -o testpaths=tests/vllm)
pytest+=(--disable-plugin-autoload -p pytest_timeout --timeout 900)

if (($#)); then
    "${pytest[@]}" "$@"
else
    "${pytest[@]}" -m "not exhaustive"
    for release in 0.23.0 0.25.1; do
        VLLM_RELEASE=$release "${pytest[@]}" tests/vllm/test_release{,_live}.py
    done
    VLLM_RELEASE=0.36.0 "${pytest[@]}" tests/vllm/test_{release,release_live,coverage,connectors,load_balancing,objects}.py
fi
