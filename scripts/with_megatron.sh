#!/usr/bin/env bash
# Run a command with this checkout and the real Megatron-Core, Megatron-Bridge and torchtitan, on the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cached_venv.sh

# These are installed without their dependencies. Megatron's wheels ask for Python 3.12, but run on 3.11.
megatron=(megatron-core==0.21.0 megatron-bridge==0.8.0)
titan=(torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2)
complete_venv() {
    pip_install --no-deps "${titan[@]}"
    pip_install --no-deps --ignore-requires-python --python-version 3.12 --only-binary=:all: \
        --target "$venv/megatron" "${megatron[@]}"
}
cached_venv megatron "${megatron[*]} ${titan[*]}"

PATH=$venv/bin:$PATH PYTHONPATH=$PWD:$venv/megatron "$@"
