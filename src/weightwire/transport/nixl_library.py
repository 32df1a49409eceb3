"""NIXL's bindings: loading them, and speaking in their terms."""

import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightwire.layout.columns import Ints
from weightwire.memory.regions import HOST
from weightwire.transport.channel import LinkError

_import_lock = threading.Lock()


@cache
def installed_package() -> str | None:
    """NIXL has a wheel for each major CUDA version. With both there, torch's version decides."""
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    packages = sorted(("nixl_cu12", "nixl_cu13"), key=lambda name: name[-2:] != cuda[:2])
    return next(filter(importlib.util.find_spec, packages), None)


def bindings() -> Any:
    """NIXL's extension module alone: importing its package resets the process's log handlers."""
    name = f"{installed_package()}._bindings"
    with _import_lock:
        if name not in sys.modules:
            package = importlib.util.find_spec(name.partition(".")[0])
            folders = package.submodule_search_locations if package else None
            spec = importlib.machinery.PathFinder.find_spec(name, folders or [])
            if spec is None or spec.loader is None:
                raise ImportError(f"there is no {name}")
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        return sys.modules[name]


def agent_name_in(metadata: bytes) -> str:
    """Without loading it. Its first field is the tag `Agent`, a 64-bit length, and the name."""
    header = b"nixlSerDes|Agent"
    if not metadata.startswith(header):
        raise LinkError("its metadata is not NIXL's", lasting=True)
    start = len(header) + 8
    length = int.from_bytes(metadata[len(header) : start], sys.byteorder)
    return metadata[start : start + length].decode(errors="replace")


def segment_of(device: int) -> Any:
    return bindings().DRAM_SEG if device == HOST else bindings().VRAM_SEG


@contextmanager
def nixl_errors(doing: str, *, lasting: bool) -> Iterator[None]:
    try:
        module = bindings()
    except ImportError as error:
        raise LinkError(f"NIXL cannot be loaded: {error}", lasting=True) from None
    # NIXL's errors share no base class.
    kinds = (RuntimeError, *(kind for name, kind in vars(module).items() if name.endswith("Error")))
    try:
        yield
    except kinds as error:
        raise LinkError(f"NIXL failed to {doing}: {error}", lasting=lasting) from None


def descriptors(runs: Ints, devices: Ints) -> NDArray[np.uint64]:
    """(address, length, device), as NIXL wants them. It calls the host device 0."""
    return np.column_stack((runs, np.maximum(devices, 0))).view(np.uint64)
