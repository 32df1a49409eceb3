"""Installed packages against those that were tested. None of them is imported."""

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from weightwire.cli.doctor.finding import Finding
from weightwire.fabric.rdma.sysfs import text_of
from weightwire.integrations.sglang import SGLANG
from weightwire.integrations.verl.hook import VERL
from weightwire.integrations.vllm import VLLM

ENGINES = {host.package: host.tested for host in (VLLM, SGLANG, VERL)}
OLDEST_TORCH, NEWEST_TESTED_TORCH, OLDEST_NIXL = "2.6", "2.13", "1.5"
_CUDA_MAJORS = ("12", "13")


def check_versions(path: list[str]) -> Iterator[Finding]:
    """`path` is where packages are looked for, as `sys.path`."""
    torch = _installed("torch", path)
    yield _check_torch(torch)
    wheels = {major: w for major in _CUDA_MAJORS if (w := _installed(f"nixl-cu{major}", path))}
    if wheels:
        yield _check_nixl(wheels, _cuda_major(torch) if torch else "")
    engines = {name: found.version for name in ENGINES if (found := _installed(name, path))}
    if not engines:
        yield Finding("engines", "skip", f"None of {', '.join(ENGINES)} is installed")
    for name, version in engines.items():
        if version.partition("+")[0] == ENGINES[name]:
            yield Finding(name, "ok", f"{version} is the tested version")
        else:
            detail = f"{version} is installed, and the plug-in was tested with {ENGINES[name]}"
            yield Finding(name, "warn", detail, f"if it fails, install {name}=={ENGINES[name]}")


def _check_torch(torch: metadata.Distribution | None) -> Finding:
    if torch is None:
        return Finding("torch", "skip", "It is not installed, so only files can be moved")
    if _minor(torch.version) < _minor(OLDEST_TORCH):
        fix = f"install torch {OLDEST_TORCH} or later"
        return Finding("torch", "fail", f"{torch.version} is too old", fix)
    if _minor(torch.version) > _minor(NEWEST_TESTED_TORCH):
        fix = f"if it fails, install torch {NEWEST_TESTED_TORCH}"
        return Finding("torch", "warn", f"{torch.version} is newer than any that was tested", fix)
    return Finding("torch", "ok", torch.version)


def _check_nixl(wheels: dict[str, metadata.Distribution], cuda: str) -> Finding:
    major = cuda if cuda in wheels else min(wheels)
    name, version = f"nixl-cu{major}", wheels[major].version
    if cuda and cuda != major:
        fix = f"install nixl-cu{cuda}" if cuda in _CUDA_MAJORS else f"use torch for CUDA {major}"
        return Finding("nixl", "warn", f"{name} is installed, but torch is for CUDA {cuda}", fix)
    if _minor(version) < _minor(OLDEST_NIXL):
        fix = f"install {name} {OLDEST_NIXL} or later"
        return Finding("nixl", "warn", f"{name} {version} is too old", fix)
    return Finding("nixl", "ok", f"{name} {version}")


def _installed(name: str, path: list[str]) -> metadata.Distribution | None:
    # An interrupted uninstall can leave a folder of metadata with nothing in it.
    found = metadata.distributions(name=name, path=path)
    return next(
        (one for one in found if one.read_text("METADATA") or one.read_text("PKG-INFO")), None
    )


def _cuda_major(torch: metadata.Distribution) -> str:
    """The version of a wheel from PyPI does not say."""
    source = text_of(Path(str(torch.locate_file("torch/version.py"))))
    found = re.search(r"^cuda\b[^=\n]*= *['\"]([0-9]+)", source, re.MULTILINE)
    return found[1] if found else ""


def _minor(version: str) -> list[int]:
    return list(map(int, re.findall(r"[0-9]+", version)[:2]))
