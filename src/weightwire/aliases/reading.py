"""The variables' values, as this process has them."""

import logging
import os
import re
from typing import Any

from weightwire.aliases.table import ROW_OF

log = logging.getLogger(__name__)

PREFIXES = ("MX_", "MODEL_EXPRESS_")

_MAY_HOLD_A_SECRET = re.compile(r":[^@]*@|\?")  # A URL's password, or its signature.


def given(name: str) -> str:
    """Empty if it is not set. Charts write an empty value for that."""
    return os.environ.get(name, "").strip()


def shown(value: object) -> str:
    return "<hidden>" if _MAY_HOLD_A_SECRET.search(str(value)) else repr(value)


def value_of(name: str) -> Any:
    """For one that stands for no setting. `None` if it is not set, overridden or invalid."""
    row, text = ROW_OF[name], given(name)
    if not text or row.gives_way_to in os.environ:
        return None
    try:
        return row.convert(text)
    except ValueError as error:
        log.warning("Ignoring %s=%s: %s", name, shown(text), error)
        return None
