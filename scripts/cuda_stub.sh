#!/usr/bin/env bash
# Runs a command with the CUDA build of torch and real CuPy, over the stub in tests/cuda_stub. It needs no GPU.
# Activate the project's venv first. The first run downloads about 1 GB into the user's cache folder.
set -euo pipefail
sources=$(cd "$(dirname "$0")/../tests/cuda_stub" && pwd)

stop() {
    echo "$0: $1" >&2
    exit 2
}
(($#)) || stop "give a command, such as: python -m pytest -m gpu tests/gpu tests/cuda"
[ "$(uname -sm)" = "Linux x86_64" ] || stop "the stub runs only on Linux on x86-64"
command -v g++ >/dev/null || stop "the stub needs g++"

# Three equals signs, so that a CPU build of the same release does not match.
packages=("torch===${CUDA_STUB_TORCH:-2.11.0}" cupy-cuda13x==14.2.0 cuda-pathfinder==1.10.2)
headers=(nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85 nvidia-nccl-cu13==2.28.9)
key() { sha256sum | cut -c1-12; }
cache=${XDG_CACHE_HOME:-$HOME/.cache}/checkpoint-engine
site=$cache/cuda-stub-$({ echo "${packages[@]}" "${headers[@]}"; python -VV; } | key)
built=$site/stub-$(cat "$sources"/{*.h,*.cpp,build.py,sitecustomize.py} | key)
unset PYTHONDONTWRITEBYTECODE # Or each process would compile torch anew.

mkdir -p "$site"
(
    flock 9
    if [ ! -e "$site/complete" ]; then
        echo "Installing into $site" >&2
        install=(python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --upgrade --target)
        "${install[@]}" "$site" "${packages[@]}"
        "${install[@]}" "$site/wheels" "${headers[@]}"
        cp -r "$site"/wheels/nvidia/*/include "$site"
        rm -r "$site/wheels"
        touch "$site/complete"
    fi
    if [ ! -e "$built/complete" ]; then
        python "$sources/build.py" "$site" "$built"
        touch "$built/complete"
    fi
) 9>"$site.lock"

CUDA_STUB_FOLDER=$(mktemp -d)
trap 'rm -rf "$CUDA_STUB_FOLDER"' EXIT
export CUDA_STUB_FOLDER PYTHONPATH=$built:$site${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$built${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
"$@"
