"""Whether some thread of this process runs Python flat out.

Then every release of the GIL costs a whole switch interval, 5 ms, and many short calls that are
quickest in a quiet process become a hundred times slower than a few long ones.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_VALID_SECONDS = 0.05
_NAP_SECONDS = 50e-6  # Long enough for a waiting thread to take the GIL.
_SHORT_TURN_SECONDS = 100e-6

_turns, _hurrying, _usual_interval = threading.Lock(), 0, 0.005
_measured_at = float("-inf")
_contended = False


def is_contended() -> bool:
    global _measured_at, _contended
    if (began := time.monotonic()) - _measured_at > _VALID_SECONDS:
        _measured_at = began
        # A thread also wakes late when every core is busy, but seldom three times running.
        _contended = all(_wakes_late() for _ in range(1 if _contended else 3))
    return _contended


@contextmanager
def in_short_turns() -> Iterator[None]:
    """For work that is many calls into numpy, and cannot be made fewer.

    While the GIL is contended, it shortens the interpreter's switch interval, and then restores it.
    """
    global _hurrying, _usual_interval
    if not (_hurrying or is_contended()):
        yield
        return
    with _turns:
        if not _hurrying:
            _usual_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual_interval, _SHORT_TURN_SECONDS))
        _hurrying += 1
    try:
        yield
    finally:
        with _turns:
            _hurrying -= 1
            _restore()


def _restore() -> None:
    if not _hurrying and math.isclose(sys.getswitchinterval(), _SHORT_TURN_SECONDS, rel_tol=0.02):
        sys.setswitchinterval(_usual_interval)  # Unless the program has chosen another meanwhile.


def _forget_in_child() -> None:
    global _hurrying, _turns
    was_hurrying, _hurrying, _turns = _hurrying, 0, threading.Lock()
    if was_hurrying:
        _restore()


os.register_at_fork(after_in_child=_forget_in_child)


def _wakes_late() -> bool:
    began = time.monotonic()
    time.sleep(_NAP_SECONDS)
    return time.monotonic() - began >= (_usual_interval if _hurrying else sys.getswitchinterval())
