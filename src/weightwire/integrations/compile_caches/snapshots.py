"""Where a host keeps the snapshots that it serves: one copy, for all its ranks.

Whoever uses one holds a shared lock on it. One that nobody uses is removed by the next process to
arrive or leave, so a crash leaves nothing for long.
"""

import contextlib
import shutil
from contextlib import closing
from pathlib import Path

from weightwire.integrations.compile_caches.facts import digest
from weightwire.integrations.compile_caches.turns import turn
from weightwire.storage.disk.locks import FileLock


class Snapshot:
    """Stays on the disk until `close`. `files` is what is served, once `whole` exists."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.files, self.whole, self.filling = folder / "files", folder / "whole", folder / "lock"
        self._lock = FileLock(folder / "users")
        self._lock.try_to_take(shared=True)  # Only a sweep could be in the way, and it is our turn.

    def close(self) -> None:
        self._lock.close()


class Snapshots:
    def __init__(self, root: Path) -> None:
        self._root = root

    def open(self, identity: str) -> Snapshot:
        with turn(self._root / "shelf.lock"):
            return Snapshot(self._root / digest(identity))

    def publishing(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Ranks finish together, and would each copy the same files."""
        return turn(self._root / f"{name}.lock")

    def sweep(self) -> None:
        if not self._root.is_dir():
            return
        with turn(self._root / "shelf.lock"):
            for folder in filter(Path.is_dir, self._root.iterdir()):
                with contextlib.suppress(OSError), closing(FileLock(folder / "users")) as lock:
                    if lock.try_to_take():
                        (folder / "whole").unlink(missing_ok=True)  # First, in case we die.
                        shutil.rmtree(folder)
