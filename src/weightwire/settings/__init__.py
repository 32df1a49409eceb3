"""`table` has every setting, and `parsers` the values that they take."""

from weightwire.settings.parsers import (
    COMPILE_CACHES,
    LEVELS,
    MIN_UPLOAD_RATE,
    SELECTORS,
    parse_device,
    parse_seconds,
    parse_size,
)
from weightwire.settings.table import Choices, Settings, choose, shown_as, timeout_argument

__all__ = [
    "COMPILE_CACHES",
    "LEVELS",
    "MIN_UPLOAD_RATE",
    "SELECTORS",
    "Choices",
    "Settings",
    "choose",
    "parse_device",
    "parse_seconds",
    "parse_size",
    "shown_as",
    "timeout_argument",
]
