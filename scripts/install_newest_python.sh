#!/usr/bin/env bash
# Installs the newest Python, with the newest of the base dependencies, into .venv-newest.
# It gets no torch, of which conda-forge has no build for it.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v micromamba >/dev/null; then
    echo "micromamba is missing, and the newest Python is installed with it:" \
        "see https://mamba.readthedocs.io" >&2
    exit 1
fi

rm -rf .venv-newest
micromamba create --quiet --yes --prefix "$PWD/.venv-newest" \
    --override-channels --channel conda-forge python=3.15
scripts/uv_install.sh .venv-newest --requirement pyproject.toml safetensors
