#!/usr/bin/env bash
# Installs what `make test-cluster` runs on loopback: the servers into .cluster/bin, and Chromium.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v micromamba >/dev/null; then
    echo "micromamba is missing, and the cluster's tests install their servers with it:" \
        "see https://mamba.readthedocs.io" >&2
    exit 1
fi

rm -rf .cluster
micromamba create --quiet --yes --prefix "$PWD/.cluster" --override-channels --channel conda-forge \
    valkey-server=9.1.0 etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-client=1.34.3 \
    kubernetes-helm=4.2.0 prometheus=2.34.0

if ! command -v chromium >/dev/null; then
    if [[ $EUID != 0 ]]; then
        echo "The page's tests need \`chromium\` on the PATH: install it" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium fonts-dejavu-core >/dev/null
fi
