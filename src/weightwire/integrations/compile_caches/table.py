"""Every compile cache, in one table: its folders, what it is keyed by, and what stays behind.

No tool is imported here. Each takes seconds to import, and some fix their folder when they are.
"""

import getpass
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_Key = Mapping[str, str]

# Patterns for the name of a file, or of any folder above it.
TRANSIENT = ("lock", "locks", "*.lock", "tmp", "tmp.*", "*.tmp", "*.tmp.*", ".staging*")
MARKERS = (
    *("fxgraph", "aotautograd", "*_compile_cache.py", "rank_*"),
    *("__grp__*", ".committed", ".ninja_log", "meta.json"),
)
"""What tells a tool that the things beside it are there, so that it must appear after them."""


class Folder(NamedTuple):
    label: str  # The same on every host.
    path: Path
    movable: bool = True  # False where its files name it by its absolute path.


class Tool(NamedTuple):
    folders: Callable[[_Key], Iterator[Folder]]
    packages: tuple[str, ...]  # Keyed by the versions of these,
    facts: tuple[str, ...] = ()  # by these from `facts.py`, and by those that count for all.
    left_out: tuple[str, ...] = ()  # Beside `TRANSIENT`.


def _path(variable: str, default: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get(variable) or default)))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid_{os.getuid()}"


def _vllm_root() -> Path:
    return _path("VLLM_CACHE_ROOT", _path("XDG_CACHE_HOME", "~/.cache") / "vllm")


def _sglang_root() -> Path:
    return _path("SGLANG_CACHE_DIR", "~/.cache/sglang")


def _torch(key: _Key) -> Iterator[Folder]:
    default = Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", _user()))
    # No variable moves these, and Inductor builds them even when every kernel is a hit. On a CPU
    # that takes a third of the cold time.
    yield Folder("headers", default / "precompiled_headers")
    yield Folder("inductor", _path("TORCHINDUCTOR_CACHE_DIR", default))
    # Once they compile, the engines point Inductor and Triton at folders below these.
    if key.get("engine") == "vllm":
        yield Folder("vllm", _vllm_root() / "torch_compile_cache", movable=False)
        if chosen := key.get("torch.cache_dir"):
            yield Folder("vllm-cache-dir", Path(chosen).absolute(), movable=False)
    if key.get("engine") == "sglang":
        yield Folder("sglang", _sglang_root() / "torch_compile_cache", movable=False)


def _triton(key: _Key) -> Iterator[Folder]:
    yield Folder("triton", _path("TRITON_CACHE_DIR", _path("TRITON_HOME", "~") / ".triton/cache"))


def _deep_gemm(key: _Key) -> Iterator[Folder]:
    """Both engines set the variable only when they first use it, and SGLang overwrites it."""
    if key.get("engine") == "sglang":
        root = _path("SGLANG_DG_CACHE_DIR", _sglang_root() / "deep_gemm")
    elif listed := os.environ.get("DG_JIT_CACHE_DIR"):
        root = Path(listed.partition(":")[0]).absolute()  # It writes to the first.
    elif key.get("engine") == "vllm":
        root = _vllm_root() / "deep_gemm"
    else:
        yield Folder("older", Path(os.path.expanduser("~/.deep_gemm/cache")))
        root = _path("DJ_JIT_CACHE_DIR", "~/.dj")
    yield Folder("deep_gemm", root / "cache")


def _flashinfer(key: _Key) -> Iterator[Folder]:
    root = _path("FLASHINFER_WORKSPACE_BASE", "~") / ".cache/flashinfer"
    yield Folder("cubins", _path("FLASHINFER_CUBIN_DIR", root / "cubins"))
    yield Folder("flashinfer", root, movable=False)  # ninja compares whole command lines.


def _tilelang(key: _Key) -> Iterator[Folder]:
    yield Folder("tilelang", _path("TILELANG_CACHE_DIR", "~/.tilelang/cache"))


def _cute(key: _Key) -> Iterator[Folder]:
    own = Path(tempfile.gettempdir(), _user())
    yield Folder("cute", _path("CUTE_DSL_CACHE_DIR", own / "cutlass_python_cache"))
    attention = own / "flash_attention_cute_dsl_cache"
    yield Folder("attention", _path("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", attention))
    if key.get("engine") == "sglang" and os.environ.get("SGLANG_CUTE_AOT_CACHE_DIR") != "":
        yield Folder("sglang", _path("SGLANG_CUTE_AOT_CACHE_DIR", _sglang_root() / "cute_aot"))


def _tvm_ffi(key: _Key) -> Iterator[Folder]:
    yield Folder("tvm_ffi", _path("TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi"), movable=False)
    if key.get("engine") == "sglang":
        yield Folder("sglang", _path("SGLANG_JIT_CACHE_DIR", "~/.cache/sglang/jit"))


TOOLS = {
    "torch": Tool(_torch, ("triton",), ("cpu", "c++")),  # It builds with -march=native.
    "triton": Tool(_triton, ("triton",)),
    "deep_gemm": Tool(_deep_gemm, ("deep_gemm", "sgl-deep-gemm"), ("nvcc",)),
    "flashinfer": Tool(
        _flashinfer,
        ("flashinfer-python", "apache-tvm-ffi"),
        ("nvcc", "c++"),
        left_out=("flashinfer_jit.log",),
    ),
    "tilelang": Tool(_tilelang, ("tilelang", "apache-tvm-ffi"), ("nvcc", "c++")),
    "cute": Tool(_cute, ("nvidia-cutlass-dsl", "apache-tvm-ffi")),
    "tvm_ffi": Tool(_tvm_ffi, ("apache-tvm-ffi",), ("nvcc", "c++")),
}
