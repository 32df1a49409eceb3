"""What a result was measured on."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path


def machine():
    processors = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", processors, re.MULTILINE)
    cores = "vCPUs" if re.search(r"\bhypervisor\b", processors) else "cores"
    linux = ".".join(platform.release().split(".")[:2])
    python = ".".join(platform.python_version_tuple()[:2])
    return (
        f"{len(os.sched_getaffinity(0))} {cores} ({model[1] if model else platform.machine()}), "
        f"with Linux {linux}, Python {python} and torch {version('torch')}"
    )
