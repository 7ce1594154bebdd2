#!/usr/bin/env bash
# Runs the demo. Arguments go to `checkpoint-engine demo`.
set -euo pipefail
caller=$PWD
cd "$(dirname "$0")/.."
source scripts/venv.sh demo
cd "$caller"
exec checkpoint-engine demo "$@"
