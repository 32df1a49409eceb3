"""Files that are replaced while a process runs, such as tokens, rules and certificates."""

import logging
import os
import stat
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
MAX_TOKEN_BYTES = 8 << 10
MAX_TOKENS = 4
LOOK_SECONDS = 1.0

_T = TypeVar("_T")


def read_small_file(path: str) -> bytes:
    """Raises `ValueError`."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # A pipe would block, or be read only once.
            raise ValueError("expected a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"expected a file that can be read ({error.strerror})") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("expected a file of at most 1 MiB")
    return data


def text_of(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # Its own text would quote a byte of a secret.
        raise ValueError("expected a file in UTF-8") from None


def split_tokens(text: str) -> tuple[str, ...]:
    """One on each line, so that the old and the new can both count while one is rotated."""
    tokens = tuple(dict.fromkeys(filter(None, map(str.strip, text.split("\n")))))
    if not 0 < len(tokens) <= MAX_TOKENS or max(map(len, tokens)) > MAX_TOKEN_BYTES:
        raise ValueError(f"expected a token of up to 8 KiB, or up to {MAX_TOKENS} on a line each")
    return tokens


def parse_tokens(data: bytes) -> tuple[str, ...]:
    """A comment must not be a token that anybody could guess. `cat` leaves each file's BOM in."""
    lines = text_of(data).replace("\ufeff", "").replace("\r", "\n").split("\n")
    return split_tokens("\n".join(line for line in lines if not line.lstrip().startswith("#")))


class Latest(Generic[_T]):
    """What `look` gave at most a second ago."""

    def __init__(self, look: Callable[[], _T], first: _T | None = None) -> None:
        self._look, self._value = look, look() if first is None else first
        self._lock, self._looked_at = threading.Lock(), time.monotonic()

    @property
    def value(self) -> _T:
        if time.monotonic() - self._looked_at >= LOOK_SECONDS:
            with self._lock:
                if time.monotonic() - self._looked_at >= LOOK_SECONDS:
                    self._value, self._looked_at = self._look(), time.monotonic()
        return self._value


class Rotating(Latest[_T]):
    """What a file holds. `parse` raises `ValueError`.

    A file that is gone or invalid counts as `otherwise`. Without that, it raises `ValueError` at
    first, and later its last value stands.
    """

    def __init__(
        self, path: str, parse: Callable[[bytes], _T], otherwise: _T | None = None
    ) -> None:
        self._path, self._parse, self._otherwise = path, parse, otherwise
        self._data: bytes | None = None
        self._complaint, self._is_first = "", True
        super().__init__(self._read)
        self._is_first = False

    def _read(self) -> _T:
        try:
            if (data := read_small_file(self._path)) == self._data:
                return self._value
            value, self._data, self._complaint = self._parse(data), data, ""
        except ValueError as error:
            if self._is_first and self._otherwise is None:
                raise
            self._data = None
            if str(error) != self._complaint:
                self._complaint = str(error)
                fate = "What it last held stands" if self._otherwise is None else "It admits nobody"
                log.error("%r cannot be used: %s. %s.", self._path, error, fate)
            return self._value if self._otherwise is None else self._otherwise
        if not self._is_first:
            log.info("Read %r again.", self._path)
        return value
