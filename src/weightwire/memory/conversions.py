"""What `publish(dtype=)` makes of each tensor."""

import re
from collections.abc import Mapping
from fnmatch import translate
from typing import Any

import torch

from weightwire.errors import InvalidInput
from weightwire.layout.dtypes import CASTABLE, DTYPES

_FLOATS = {getattr(torch, DTYPES[code].name) for code in CASTABLE}

Conversions = tuple[tuple[re.Pattern[str], torch.dtype | None], ...]


def parse_conversions(dtype: object) -> Conversions:
    rules = dtype.items() if isinstance(dtype, Mapping) else [("*", dtype)]
    parsed: list[Any] = []
    for glob, target in rules:
        known = target is None or (isinstance(target, torch.dtype) and target in _FLOATS)
        if not isinstance(glob, str) or not known:
            raise InvalidInput(
                "`dtype` takes torch.float32, torch.float16 or torch.bfloat16, or a mapping from "
                f"name globs to those or None, not {repr(dtype)[:200]}"
            )
        parsed.append((re.compile(translate(glob)), target))
    return tuple(parsed)


def converted(name: str, dtype: torch.dtype, conversions: Conversions) -> torch.dtype:
    if dtype in _FLOATS:
        for glob, target in conversions:
            if glob.match(name):
                return target or dtype
    return dtype
