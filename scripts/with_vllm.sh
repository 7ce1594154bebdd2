#!/usr/bin/env bash
# Run a command with this checkout and the real vLLM, on the CPU. VLLM_RELEASE chooses another release than 0.32.0.
# The first run builds a venv of about 4 GB in the user's cache folder.
set -euo pipefail
cd "$(dirname "$0")/.."

# These are installed without their dependencies.
bare=(vllm==0.32.0 verl==0.9.1 TransferQueue==0.1.11 torchvision==0.28.0 nixl==1.5.2 nixl-cu13==1.5.2)
release=${VLLM_RELEASE:-}
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
key=$({ echo "${bare[*]}"; "$python" -VV; cat tests/vllm/requirements.txt; } | sha256sum | cut -c1-12)
venv=$cache/vllm-$key
overlay=${release:+$venv/releases/$release}
unset PYTHONDONTWRITEBYTECODE # Without cached bytecode, each server takes minutes to start.

mkdir -p "$cache"
(
    flock 9
    if [ ! -e "$venv/complete" ]; then
        echo "Building $venv" >&2
        "$python" -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet -r tests/vllm/requirements.txt
        "$venv/bin/pip" install --quiet --no-deps "${bare[@]}"
        # Multimodal models import torchvision. This module of it fails to import beside a torch without CUDA.
        : >"$(echo "$venv"/lib/*/site-packages/torchvision)/_meta_registrations.py"
        touch "$venv/complete"
    fi
    # Another release goes in front of the venv's packages, with those that it needs otherwise.
    if [ -n "$release" ] && [ ! -e "$overlay/complete" ]; then
        case $release in
            0.3[3-5].*) others=(compressed-tensors==0.20.1) ;;
            0.3[6-9].*) others=(compressed-tensors==0.20.1 "meteorjson>=3.13,<4") ;;
            *) others=() ;;
        esac
        rm -rf "$overlay"
        "$venv/bin/pip" install --quiet --no-deps --no-compile --target "$overlay" "vllm==$release" "${others[@]}"
        find "$overlay/vllm" -name '*.so' -delete # Kernels for GPUs.
        touch "$overlay/complete"
    fi
) 9>"$venv.lock"

# Checkouts share the venv, so each run installs its own in a folder apart. vLLM finds the entry point there.
package=$(mktemp -d)
trap 'rm -rf "$package"' EXIT
"$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-build-isolation --target "$package" .

PATH=$venv/bin:$PATH PYTHONPATH=$PWD:$PWD/tests/vllm/plugin:$package${overlay:+:$overlay} "$@"
