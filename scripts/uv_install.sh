#!/usr/bin/env bash
# Usage: uv_install.sh VENV ARGUMENT...
# Installs into an environment with uv, from `make .tools/ready`. It takes a fraction of pip's time,
# and unpacks and stores once what several environments share, such as torch.
set -euo pipefail
tools=$(cd "$(dirname "$0")/../.tools" && pwd)
venv=$1
shift

index=${PIP_INDEX_URL:-$("${PYTHON:-python3}" -m pip config get global.index-url 2>/dev/null || true)}
exec "$tools/bin/uv" pip install --quiet --python "$venv/bin/python" \
    ${index:+--default-index "$index"} --overrides "$tools/torch.txt" "$@"
