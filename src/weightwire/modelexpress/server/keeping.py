"""Where, and by which clock, the records of stock clients are kept."""

import time

from weightwire.coordinator.keys import key_of

FORMAT_VERSION = 1  # Part of every key.


def key(kind: str, *parts: str) -> str:
    return key_of("modelexpress", f"v{FORMAT_VERSION}", kind, *parts)


def now_ms() -> int:
    return time.time_ns() // 1_000_000
