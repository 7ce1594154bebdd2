#!/usr/bin/env bash
# Open a shell in which `vllm serve` runs on the CPU, with the plain-torch kernels of the tests. Arguments go to bash.
set -euo pipefail

vllm() {
    command vllm "$@" --enforce-eager --compilation-config '{"custom_ops": ["none"]}' \
        --max-model-len 1024 --kv-cache-memory-bytes 134217728 --gpu-memory-utilization 0.05
}
export -f vllm
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1

exec "$(dirname "$0")/with_vllm.sh" env --chdir "$PWD" bash "$@"
