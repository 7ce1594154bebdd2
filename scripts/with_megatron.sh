#!/usr/bin/env bash
# Run a command with this checkout and the real Megatron-Core, Megatron-Bridge and torchtitan, on the CPU.
# The first run builds a venv in the user's cache folder.
set -euo pipefail
cd "$(dirname "$0")/.."

# These are installed without their dependencies. Megatron's wheels ask for Python 3.12, but run on 3.11.
megatron=(megatron-core==0.21.0 megatron-bridge==0.8.0)
titan=(torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2)
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
key=$({ echo "${megatron[*]} ${titan[*]}"; "$python" -VV; cat tests/megatron/requirements.txt; } | sha256sum | cut -c1-12)
venv=$cache/megatron-$key
unset PYTHONDONTWRITEBYTECODE # Only what is imported gets compiled, and it must be kept.

mkdir -p "$cache"
(
    flock 9
    if [ ! -e "$venv/complete" ]; then
        echo "Building $venv" >&2
        "$python" -m venv --clear "$venv"
        install=("$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile)
        "${install[@]}" -r tests/megatron/requirements.txt
        "${install[@]}" --no-deps "${titan[@]}"
        "${install[@]}" --no-deps --ignore-requires-python --python-version 3.12 --only-binary=:all: \
            --target "$venv/megatron" "${megatron[@]}"
        touch "$venv/complete"
    fi
) 9>"$venv.lock"

PATH=$venv/bin:$PATH PYTHONPATH=$PWD:$venv/megatron "$@"
