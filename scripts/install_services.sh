#!/usr/bin/env bash
# Installs the object stores that `make test-storage` runs on loopback, into .services/bin.
set -euo pipefail
cd "$(dirname "$0")/.."

minio=2025.01.20.14.49.07
azurite=3.35.0
gcs_emulator=2026.7.19

# Arguments: a program, what it installs, and where to get it.
need() {
    command -v "$1" >/dev/null && return
    echo "$1 is missing, and the storage tests install $2 with it: see $3" >&2
    exit 1
}
need micromamba MinIO https://mamba.readthedocs.io
need npm Azurite https://nodejs.org

services=$PWD/.services
rm -rf "$services"
mkdir -p "$services/bin"

micromamba create --quiet --yes --prefix "$services/minio" \
    --override-channels --channel conda-forge "minio-server=$minio"
npm install --prefix "$services/azurite" --loglevel error --no-audit --no-fund --ignore-scripts \
    "azurite@$azurite"
"${PYTHON:-python3}" -m venv "$services/gcs"
"$services/gcs/bin/python" -m pip install --quiet --disable-pip-version-check \
    "gcp-storage-emulator==$gcs_emulator"

ln -s ../minio/bin/minio ../azurite/node_modules/.bin/azurite-blob ../gcs/bin/gcp-storage-emulator \
    "$services/bin"
