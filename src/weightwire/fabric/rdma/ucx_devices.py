"""The user's `UCX_NET_DEVICES`, read as UCX 1.23 reads it.

It is `all`, or names between commas, which a leading `^` turns into those to avoid. A name is a
port (`mlx5_0:1`) or a whole device (`mlx5_0`), and may hold one range (`mlx5_[0-3]`). Spaces are
part of a name, there are no wildcards, and an empty value allows nothing.
"""

import os
import re
from dataclasses import dataclass

_RANGE = re.compile(r"(.*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)")
_NUMBER = "(0|[1-9][0-9]*)"


@dataclass(frozen=True)
class DeviceList:
    entries: tuple[str, ...]
    negated: bool

    def allows(self, port: str) -> bool:
        return self._lists(port) != self.negated

    def asks_for(self, port: str) -> bool:
        """Whether the user chose this port, and did not merely leave it in."""
        return self._lists(port) and not self.negated

    def _lists(self, port: str) -> bool:
        return any(entry_matches(entry, port) for entry in self.entries)


def ucx_net_devices() -> DeviceList:
    text = os.environ.get("UCX_NET_DEVICES", "all")
    entries = tuple(filter(None, text.removeprefix("^").split(",")))
    if entries == ("all",):  # With or without the caret.
        return DeviceList((), negated=True)
    return DeviceList(entries, negated=text.startswith("^"))


def entry_matches(entry: str, port: str) -> bool:
    names = (port, port.partition(":")[0])
    if not (ranged := _RANGE.fullmatch(entry)):
        return entry in names
    prefix, first, last, suffix = ranged.groups()
    found = (re.fullmatch(re.escape(prefix) + _NUMBER + re.escape(suffix), name) for name in names)
    return any(number and int(first) <= int(number[1]) <= int(last) for number in found)
