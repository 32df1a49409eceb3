"""Reading the kernel's files, any of which may be missing, hidden or gone a moment later."""

import os
import re
from pathlib import Path

_PAGE_BYTES = 4096


def read_text(path: Path) -> str:
    """Raises `OSError`."""
    # `open` makes twice the system calls, and each waits for the GIL in a busy process.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PAGE_BYTES).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def text_of(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return read_text(path)
    except OSError:
        return ""


def names_in(folder: Path) -> list[str]:
    """With `mlx5_2` before `mlx5_10`. Empty if it cannot be listed."""
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):  # Part of the path may have come from another file.
        return []
    return sorted(names, key=lambda name: re.sub(r"[0-9]+$", lambda n: n[0].zfill(9), name))
