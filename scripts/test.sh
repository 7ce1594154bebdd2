#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh dev
(($#)) || set -- --numprocesses 2 --dist loadfile # Much of their time is spent waiting.
exec python -m pytest "$@"
