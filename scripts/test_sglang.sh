#!/usr/bin/env bash
# Test this checkout against real SGLang servers, on the CPU. Arguments go to pytest.
# The first run builds a venv in the user's cache folder. SGLang needs Python 3.11 or later.
set -euo pipefail
cd "$(dirname "$0")/.."

bare=(sglang==1.0.1 torchvision==0.28.0) # Installed without what they ask for.
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
key=$({ echo "${bare[@]}"; "$python" -VV; cat tests/sglang/requirements.txt; } | sha256sum | cut -c1-12)
venv=$cache/sglang-$key
unset PYTHONDONTWRITEBYTECODE # Only what is imported gets compiled, and it must be kept.

mkdir -p "$cache"
(
    flock 9
    if [ ! -e "$venv/complete" ]; then
        echo "Building $venv" >&2
        "$python" -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --no-compile -r tests/sglang/requirements.txt
        "$venv/bin/pip" install --quiet --no-compile --no-deps "${bare[@]}"
        touch "$venv/complete"
    fi
) 9>"$venv.lock"

PYTHONPATH=$PWD "$venv/bin/python" -m pytest -o addopts=--strict-markers -o testpaths=tests/sglang --timeout 900 "$@"
