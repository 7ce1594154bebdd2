#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark on one GPU, in under 10 minutes, and carries on past a failure.
# It uses the python on PATH if that has all it needs, and then downloads nothing. Logs go to $OUT, if that is set.
# With --offline, or with PIP_NO_INDEX set, it never downloads: it stops and says what is lacking.
set -uo pipefail
offline=
case ${PIP_NO_INDEX:-0} in 0 | [Ff]alse | [Nn]o | [Oo]ff) ;; *) offline=PIP_NO_INDEX ;; esac
case $* in
"") ;;
--offline) offline=--offline ;;
*)
    echo "usage: $0 [--offline]" >&2
    exit 2
    ;;
esac
logs=$(realpath -m "${OUT:-$(mktemp -d)}")
cd "$(dirname "$0")/.." || exit
mkdir -p "$logs"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
unset PYTHONDONTWRITEBYTECODE

ready() {
    timeout 120 python -c '
import importlib, sys
lacking = []
for name in "torch cupy numpy pydantic zmq safetensors xxhash httpx tqdm zstandard pytest pytest_timeout hypothesis cloudpickle".split():
    try:
        importlib.import_module(name)
    except ImportError as error:
        lacking.append(f"{name} ({error})")
if "torch" in sys.modules and not sys.modules["torch"].cuda.is_available():
    lacking.insert(0, "a GPU that its torch can see")
if lacking:
    sys.exit("\n  ".join([f"{sys.executable} lacks:", *lacking]))
import cupy, torch, checkpoint_engine.ps, checkpoint_engine.worker
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CuPy {cupy.__version__}")'
}

if ! ready; then
    if [ -n "$offline" ]; then
        echo "Stopping, since $offline forbids downloads. Install what is lacking, or put its folder on PYTHONPATH." >&2
        exit 2
    fi
    set -e
    # shellcheck disable=SC1091
    source scripts/venv.sh dev
    set +e
    ready || exit 2
fi

SECONDS=0 # Installing, and the first import from a cold disk, take nothing from the first part.
summary=() status=0 running=
trap '[ -z "$running" ] || kill "$running"; exit 130' INT TERM

# part NAME END COMMAND...: it is stopped END seconds after the start, so time that one part leaves goes to the next.
part() {
    local name=$1 end=$2 start=$SECONDS ended verdict
    shift 2
    echo "== $name"
    # On an interrupt, unlike on SIGTERM, pytest still prints its tracebacks and what the tests have measured.
    : >"$logs/$name.log"
    timeout --signal=INT --kill-after=10 $((end > start ? end - start : 1)) "$@" >>"$logs/$name.log" 2>&1 &
    running=$!
    tail --follow --lines=+1 --sleep-interval=0.1 --pid="$running" "$logs/$name.log" &
    wait "$running"
    ended=$?
    wait
    case $ended in
    0) verdict=passed ;;
    124 | 137) verdict="TIMED OUT" ;;
    *) verdict=FAILED ;;
    esac
    running=
    if [ "$verdict" = passed ] && grep -q 'MISSED$' "$logs/$name.log"; then verdict="MISSED A TARGET"; fi
    [ "$verdict" = passed ] || status=1
    summary+=("$(printf '%-12s %3d s  %s' "$name" $((SECONDS - start)) "$verdict")")
}

tests=(python -m pytest -m "gpu and not slow" -v -rPs --tb=short --timeout 60 -p no:cacheprovider)
part assumptions 70 "${tests[@]}" tests/gpu/test_assumptions.py
part benchmark 240 python -c 'import sys; from checkpoint_engine.cli import main; sys.exit(main())' bench --suite gpu
part publish 390 "${tests[@]}" tests/gpu/test_{experts,publish,computed,objects}.py
part updates 470 "${tests[@]}" tests/gpu/test_updates.py
part faults 550 "${tests[@]}" tests/gpu/test_faults.py

echo "== summary"
printf '%s\n' "${summary[@]}" "Logs are in $logs"
exit $status
