#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark on one GPU, in under 8 minutes, and carries on past a failure.
# It uses the python on PATH if that has all it needs, and then downloads nothing. Logs go to $OUT, if that is set.
set -uo pipefail
logs=$(realpath -m "${OUT:-$(mktemp -d)}")
cd "$(dirname "$0")/.." || exit
mkdir -p "$logs"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
unset PYTHONDONTWRITEBYTECODE

ready() {
    timeout 60 python -c '
import sys
try:
    import torch
    if not torch.cuda.is_available():
        sys.exit(f"{sys.executable}: torch {torch.__version__} sees no GPU")
    import cloudpickle, cupy, hypothesis, pytest_timeout, safetensors, tqdm
    import checkpoint_engine.ps, checkpoint_engine.worker
except ImportError as error:
    sys.exit(f"{sys.executable}: {error}")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CuPy {cupy.__version__}")'
}

if ! ready; then
    set -e
    # shellcheck disable=SC1091
    source scripts/venv.sh dev
    set +e
    SECONDS=0 # Installing does not count.
    ready || exit 2
fi

summary=() status=0 running=
trap '[ -z "$running" ] || kill "$running"; exit 130' INT TERM

# part NAME END COMMAND...: it is stopped END seconds after the start, so time that one part leaves goes to the next.
part() {
    local name=$1 end=$2 start=$SECONDS verdict
    shift 2
    echo "== $name"
    timeout --kill-after=5 $((end > start ? end - start : 1)) "$@" >"$logs/$name.log" 2>&1 &
    running=$!
    wait "$running"
    case $? in
    0) verdict=passed ;;
    124 | 137) verdict="TIMED OUT" ;;
    *) verdict=FAILED ;;
    esac
    running=
    if [ "$verdict" = passed ] && grep -q 'MISSED$' "$logs/$name.log"; then verdict="MISSED A TARGET"; fi
    [ "$verdict" = passed ] || status=1
    cat "$logs/$name.log"
    summary+=("$(printf '%-12s %3d s  %s' "$name" $((SECONDS - start)) "$verdict")")
}

tests=(python -m pytest -m gpu -v -rP --tb=short --timeout 60 -p no:cacheprovider)
part assumptions 120 "${tests[@]}" tests/gpu/test_assumptions.py
part updates 260 "${tests[@]}" tests/gpu/test_updates.py
part faults 380 "${tests[@]}" tests/gpu/test_faults.py
part benchmark 465 python -c 'import sys; from checkpoint_engine.cli import main; sys.exit(main())' bench --suite gpu

echo "== summary"
printf '%s\n' "${summary[@]}" "Logs are in $logs"
exit $status
