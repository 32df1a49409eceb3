"""The errors that the public API raises. Each message names the cause and the way out."""

from collections.abc import Sequence
from typing import TypeVar

_NAMED_AT_MOST = 3
_E = TypeVar("_E", bound=BaseException)


class WeightwireError(Exception):
    """The base of every error that weightwire raises."""


class NotFound(WeightwireError):
    """Nobody has the version, or the checkpoint does not exist."""


class Conflict(WeightwireError):
    """The name already stands for other bytes, or the memory is being filled by another pull."""


class LayoutMismatch(WeightwireError):
    """The destination cannot hold the version. Nothing was written."""


class Unavailable(WeightwireError):
    """The coordinator or the sources did not answer in time. Nothing was written."""


class Unauthorized(WeightwireError):
    """A token is missing or wrong."""


class InvalidInput(WeightwireError):
    """An argument, a setting or a file is not usable."""


class TransferFailed(WeightwireError):
    """A pull failed once writing may have begun. `dirty` says whether the destination changed."""

    def __init__(self, message: str, dirty: bool = True) -> None:
        super().__init__(message)
        self.dirty = dirty


def client_closed() -> InvalidInput:
    return InvalidInput("This client is closed: make another with connect()")


def first_few(items: Sequence[str], total: int | None = None, separator: str = ", ") -> str:
    """Name the first few items and count the rest, so that a message stays one sentence."""
    shown = items[:_NAMED_AT_MOST]
    rest = (len(items) if total is None else total) - len(shown)
    return separator.join(shown) + (f" and {rest:,} more" if rest else "")


def detached(error: _E) -> _E:
    """To be kept. Tracebacks, its own and its cause's, would keep the caller's tensors alive."""
    error.__context__ = None
    return error.with_traceback(None)
