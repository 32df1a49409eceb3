"""One limit for a whole exchange. A socket's own timeout starts again with every byte."""

import time


def seconds_until(deadline: float) -> float:
    """Raises `TimeoutError` once none are left."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left
