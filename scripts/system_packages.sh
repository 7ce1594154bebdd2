#!/usr/bin/env bash
# Installs what the tests between hosts need, on Debian, as root: ip and tc, and Mooncake with its libraries.
# Run it once .venv exists. Without it, those tests are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
command -v ip >/dev/null && command -v tc >/dev/null || missing+=(iproute2)
libraries=$(PATH="$PATH:/sbin" ldconfig -p)
for pair in libibverbs.so.1:libibverbs1 libnuma.so.1:libnuma1 libcurl.so.4:libcurl4; do
  [[ $libraries == *"${pair%:*} "* ]] || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

# The wheel of the p2p extra needs CUDA's libraries. This one is the same engine without them.
if ! .venv/bin/python -c 'import mooncake.engine' 2>/dev/null; then
  .venv/bin/python -m pip install --quiet --no-deps 'mooncake-transfer-engine-non-cuda~=0.3.13'
  .venv/bin/python -c 'import mooncake.engine'
fi
