#!/usr/bin/env bash
# Run a command with this checkout and the real SGLang, on the CPU. SGLang needs Python 3.11 or later.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cached_venv.sh

# These are installed without their dependencies.
bare=(sglang==1.0.1 torchvision==0.28.0 nixl==1.5.2 nixl-cu13==1.5.2)
complete_venv() {
    pip_install --no-deps "${bare[@]}"
    mend_torchvision
}
cached_venv sglang "${bare[*]}"
install_checkout

PATH=$venv/bin:$package/bin:$PATH PYTHONPATH=$PWD:$package "$@"
