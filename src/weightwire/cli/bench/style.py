"""How results are printed. The manual's tables are the same results, in another style."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weightwire.cli.output import say, say_table

MET, MISSED = "met", "MISSED"


class Style(NamedTuple):
    title: Callable[[str], None]
    table: Callable[[Sequence[Sequence[str]]], None]
    line: Callable[[str], None]
    detail: Callable[[str], None]  # Where the time went.


PLAIN = Style(say, say_table, say, say)


def verdict(is_met: bool) -> str:
    return MET if is_met else MISSED
