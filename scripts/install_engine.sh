#!/usr/bin/env bash
# Usage: install_engine.sh vllm|sglang [engine|plugins]
# Installs an engine's official wheel into .venv-ENGINE, with the rig that lets it run on a CPU.
# The step `engine` is slow, and `plugins` only registers weightwire and the rig. Default: both.
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
vllm)
    packages=(vllm==0.35.0)
    imports="vllm.entrypoints.cli.serve, vllm_rig.worker, vllm.model_executor.models.transformers"
    ;;
sglang)
    # SGLang imports these two, and counts on packages in skip.txt to bring them.
    packages=(sglang==1.0.1 triton==3.9.0 dill)
    imports="sglang.srt.entrypoints.http_server, sglang.srt.models.llama"
    ;;
*)
    echo "usage: $0 vllm|sglang [engine|plugins]" >&2
    exit 2
    ;;
esac

python=${PYTHON:-python3}
venv=$PWD/.venv-$1
rigs=$PWD/tests/integrations/engines/rigs
rig=$rigs/$1

install() { scripts/uv_install.sh "$venv" "$@"; }

engine() {
    "$python" -m venv --clear --without-pip "$venv"
    install --excludes "$rig/skip.txt" "${packages[@]}"

    site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf '%s\n' "$rigs/common" "$rig" >"$site/rig.pth"
    [[ $rig != */sglang ]] || echo "import sglang_rig.boot" >>"$site/rig.pth"

    # Importing compiles only what is used, a small part of what is installed.
    env -u PYTHONDONTWRITEBYTECODE unshare -rn "$venv/bin/python" -c "import $imports" \
        >"$venv/imports.log" 2>&1 || { cat "$venv/imports.log" >&2 && exit 1; }
}

plugins() {
    install --reinstall-package weightwire --editable ".[cloud]" --editable "$rig"
}

case "${2:-both}" in
engine) engine ;;
plugins) plugins ;;
both) engine; plugins ;;
*)
    echo "the step is engine or plugins, not '$2'" >&2
    exit 2
    ;;
esac
