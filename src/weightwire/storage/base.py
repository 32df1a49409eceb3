"""The contract of a place that files come from: a folder, a Hub commit or a bucket's prefix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.storage.names import Choice
from weightwire.storage.retrier import Retrier

Stream = Callable[[Ints], None]
"""Fills runs of memory with the next bytes of a range."""


class File(NamedTuple):
    name: str  # Below its place, with slashes.
    size: int
    tag: str  # Changes whenever the bytes do: an ETag, a hash, or a file's times.


class Place(ABC):
    """Lists each thing once, and keeps to what it saw. Every failure is a `WeightwireError`."""

    model: str
    """A URI that leads here from any working directory."""
    entry: str = ""
    """The one file that the URI named, if it did. Names are then those of the folder around it."""
    remote: bool = True
    """Whether a request is costly, so that a slice is cut from whole ranges, which are shared."""
    commit: str = ""
    """Its version, where it names one itself. Otherwise that is a fingerprint of its files."""
    latency: float = 0.0
    """The shortest wait for a first byte so far, in seconds."""

    @property
    def notes(self) -> list[str]:
        """What it had to make do with, for the report."""
        return []

    @property
    def is_whole(self) -> bool:
        """False where it lists only what a cache happens to have."""
        return True

    def is_remote(self, file: File) -> bool:
        return self.remote

    def require_access(self, file: File, retrier: Retrier) -> None:  # noqa: B027
        """Before a checkpoint is opened, for each of its files."""

    def require_usable(self, wanted: Sequence[File], choice: Choice) -> None:  # noqa: B027
        """Before a fetch of these files, which the choice took from `everything`."""

    @abstractmethod
    def everything(self) -> Mapping[str, File]:
        """The files at any depth, by name."""

    def top(self) -> Mapping[str, File]:
        """Those in no subfolder. There may be far fewer."""
        return {name: file for name, file in self.everything().items() if "/" not in name}

    def find(self, name: str) -> File | None:
        """One that an index names, at any depth."""
        return self.everything().get(name)

    @abstractmethod
    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        """A range that is not empty, for any thread. Raises, by its end, if the file changed."""

    def opened(self, file: File) -> AbstractContextManager[int] | None:
        """A descriptor, if it is on this machine. Raises, by its end, if the file changed."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of idle connections. It can still be read afterwards."""

    def read(self, file: File, start: int, end: int, retrier: Retrier) -> bytes:
        data = np.empty(end - start, dtype=np.uint8)
        if len(data):
            with self.reading(file, start, end, retrier) as stream:
                stream(ints([(data.ctypes.data, len(data))]))
        return data.tobytes()
