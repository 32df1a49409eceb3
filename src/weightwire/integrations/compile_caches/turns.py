"""Taking turns between the ranks of a host."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from weightwire.errors import Unavailable
from weightwire.storage.disk.locks import FileLock

_PATIENCE_SECONDS = 60.0  # Enough to move a cache of the largest size.


@contextmanager
def turn(path: Path) -> Iterator[bool]:
    """Says whether another process had the turn when we asked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(FileLock(path)) as lock:
        waited = not lock.try_to_take()
        if (other := lock.take(f"process {os.getpid()}", _PATIENCE_SECONDS)) is not None:
            raise Unavailable(
                f"{other!r} has kept {str(path)!r} locked for {_PATIENCE_SECONDS:g} s: stop it, if "
                "it is stuck"
            )
        yield waited
