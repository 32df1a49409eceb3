"""Keeping the garbage collector out of work that makes a few objects for each tensor.

Each 70,000 new objects can set off a full collection, which visits all that torch and the model
have made. For 50,000 tensors that takes longer than moving their bytes.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only around work that waits for nothing. Where pauses overlap, the first to begin ends it."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    gc.enable()
    _is_paused = False


def _resume_in_child() -> None:
    if _is_paused:  # By a thread that the child does not have.
        _resume()


os.register_at_fork(after_in_child=_resume_in_child)
