#!/usr/bin/env bash
# Run a command with this checkout and the real vLLM, on the CPU. VLLM_RELEASE chooses another release than 0.32.0.
# The first run builds a venv of about 4 GB.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cached_venv.sh

# These are installed without their dependencies.
bare=(vllm==0.32.0 verl==0.9.1 TransferQueue==0.1.11 torchvision==0.28.0 nixl==1.5.2 nixl-cu13==1.5.2)
complete_venv() {
    pip_install --no-deps "${bare[@]}"
    mend_torchvision
}
cached_venv vllm "${bare[*]}"

# Another release goes in front of the venv's packages, with those that it needs otherwise.
release=${VLLM_RELEASE:-}
overlay=${release:+$venv/releases/$release}
(
    flock 9
    if [ -n "$release" ] && [ ! -e "$overlay/complete" ]; then
        case $release in
            0.3[3-5].*) others=(compressed-tensors==0.20.1) ;;
            0.3[6-9].*) others=(compressed-tensors==0.20.1 "meteorjson>=3.13,<4") ;;
            *) others=() ;;
        esac
        rm -rf "$overlay"
        pip_install --no-deps --target "$overlay" "vllm==$release" "${others[@]}"
        find "$overlay/vllm" -name '*.so' -delete # Kernels for GPUs.
        touch "$overlay/complete"
    fi
) 9>"$venv.lock"
install_checkout

PATH=$venv/bin:$package/bin:$PATH PYTHONPATH=$PWD:$PWD/tests/vllm/plugin:$package${overlay:+:$overlay} "$@"
