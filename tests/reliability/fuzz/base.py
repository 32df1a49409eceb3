"""What a target is, and what targets share.

An input is a list of *parts*, such as a header and a body, or the messages of a conversation. A
target frames, compresses and seals them itself, so that a mutation gets past those checks.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from weightwire.errors import WeightwireError

SEPARATOR = b"\n--next part--\n"


class Target(NamedTuple):
    check: Callable[..., None]
    """Takes the parts. It returns if they are accepted, and asserts what must then hold."""
    seeds: Sequence[Sequence[bytes]]
    """Each must be accepted."""
    refusals: tuple[type[Exception], ...] = (WeightwireError,)
    is_sequence: bool = False
    """Parts may be added, dropped and moved. Otherwise each keeps its place."""


TARGETS: dict[str, Callable[[], Target]] = {}


def target(make: Callable[[], Target]) -> Callable[[], Target]:
    """It is made in a process of its own, whose working folder is empty."""
    TARGETS[make.__name__] = make
    return make


def each(*texts: str | bytes) -> list[list[bytes]]:
    """Seeds of one part."""
    return [[os.fsencode(text)] for text in texts]


def fresh_folder(name: str, files: dict[str, bytes]) -> Path:
    shutil.rmtree(folder := Path(name).absolute(), ignore_errors=True)
    folder.mkdir()
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


@contextmanager
def variables(**values: bytes) -> Iterator[None]:
    """No variable can hold a NUL."""
    texts = {name: os.fsdecode(value.replace(b"\0", b"")) for name, value in values.items()}
    with mock.patch.dict(os.environ, texts):
        yield
