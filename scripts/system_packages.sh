#!/usr/bin/env bash
# Installs ip and tc, on Debian, as root. Without them, the tests between hosts are skipped.
set -euo pipefail

if ! command -v ip >/dev/null || ! command -v tc >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends iproute2
fi
