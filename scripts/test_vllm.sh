#!/usr/bin/env bash
# Test this checkout against real vLLM servers, on the CPU. Arguments go to pytest.
# The first run builds a venv of about 4 GB in the user's cache folder, and downloads SmolLM2-135M.
set -euo pipefail
cd "$(dirname "$0")/.."

vllm=vllm==0.32.0
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
key=$({ echo "$vllm"; "$python" -VV; cat tests/vllm/requirements.txt; } | sha256sum | cut -c1-12)
venv=$cache/vllm-$key
unset PYTHONDONTWRITEBYTECODE # Without cached bytecode, each server takes minutes to start.

mkdir -p "$cache"
(
    flock 9
    if [ ! -e "$venv/complete" ]; then
        echo "Building $venv" >&2
        "$python" -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet -r tests/vllm/requirements.txt
        "$venv/bin/pip" install --quiet --no-deps "$vllm"
        touch "$venv/complete"
    fi
) 9>"$venv.lock"

# Checkouts share the venv, so each run installs its own in a folder apart. vLLM finds the entry point there.
package=$(mktemp -d)
trap 'rm -rf "$package"' EXIT
"$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-build-isolation --target "$package" .

PYTHONPATH=$PWD:$package "$venv/bin/python" -m pytest -o addopts=--strict-markers -o testpaths=tests/vllm --timeout 900 "$@"
