#!/usr/bin/env bash
# Installs the project as a user would, and runs it from outside the checkout. Run by `make test-install`.
set -euo pipefail

checkout=$PWD
scratch=$(mktemp -d)
started=()
trap 'kill "${started[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
cd "$scratch"

# Arguments: a file that a background command prints JSON to, and a key.
first_line_key() {
    for _ in $(seq 200); do [[ -s $1 ]] || sleep 0.1; done
    "$checkout/.venv/bin/python" -c "import json, sys; print(json.load(open(sys.argv[1]))['$2'])" "$1"
}

# Arguments: a Python with no torch.
check_services() {
    if "$1" -c 'import torch' 2>/dev/null; then
        echo "$1 has torch, and the base install must not" >&2
        exit 1
    fi
    rm -f serve.json seed.json
    "$1" -m weightwire serve --listen 127.0.0.1:0 --http 127.0.0.1:0 --json >serve.json &
    started+=($!)
    server=$(first_line_key serve.json address)
    "$1" -c 'import sys, http.client as h; (c := h.HTTPConnection(sys.argv[1])).request("GET", "/")
assert b"main.js" in c.getresponse().read()' "$(first_line_key serve.json http_address)"
    "$1" -m weightwire seed checkpoint --server "$server" --json >seed.json &
    started+=($!)
    version=$(first_line_key seed.json version)
    "$1" -m weightwire status --server "$server" | grep "$version.*127.0.0.1"
    "$1" -m weightwire demo | grep "over the local transport"
}

"$checkout/.venv/bin/python" - <<'PYTHON'
import os, numpy, safetensors.numpy
os.mkdir("checkpoint")
safetensors.numpy.save_file({"w": numpy.arange(10**6)}, "checkpoint/model.safetensors")
PYTHON

echo "== pip install git+file://, with no torch"
"$checkout/.venv/bin/python" -m venv from-git
from-git/bin/pip install --quiet "git+file://$checkout"
from-git/bin/weightwire --version
check_services from-git/bin/python

echo "== the oldest dependencies"
PYTHONPATH=$checkout/src check_services "$checkout/.venv-oldest/bin/python"

echo "== a wheel, with the demo extra"
"$checkout/.venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
"$checkout/.venv/bin/python" -m venv from-wheel
"$checkout/scripts/uv_install.sh" from-wheel torch  # pip would unpack it again.
from-wheel/bin/pip install --quiet --no-compile torch==2.13.0 "$(echo dist/weightwire-*.whl)[demo]"
from-wheel/bin/weightwire demo | grep "answers with the same"
