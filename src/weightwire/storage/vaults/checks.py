"""What every kind of vault refuses, in the same words."""

from collections.abc import Iterable, Iterator

from weightwire.errors import InvalidInput
from weightwire.storage.objects.bucket import is_key
from weightwire.storage.retrier import Retrier


def require_name(name: str, uri: str) -> str:
    """Wider than the contract's names, so that a stray file that is listed can be deleted."""
    if not is_key(name):
        raise InvalidInput(
            f"{name!r} is not the name of a file in {uri!r}: give a relative one, with no empty "
            "part, part of dots or control character"
        )
    return name


def too_large(what: str, most: int) -> InvalidInput:
    return InvalidInput(
        f"{what} is larger than the {most:,} bytes that such a file may have: check what wrote it"
    )


def bounded(
    chunks: Iterable[bytes | memoryview], most: int, what: str, retrier: Retrier
) -> Iterator[memoryview]:
    """Each as flat bytes, until they are too many or the retrier is cancelled."""
    total = 0
    for chunk in chunks:
        retrier.pause(0)
        view = memoryview(chunk)
        if (total := total + view.nbytes) > most:
            raise too_large(what, most)
        if view.nbytes:
            yield view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
    retrier.pause(0)
