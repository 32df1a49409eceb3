"""The committed record of what has been released, and how today's code compares with it.

A record has sections, and each maps a name to all that must stay true of it. A parameter, a flag or
a field is named `WHOLE(PART)`, and its fact ends in "required" if callers must give it.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def read(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def write(name, record):
    (FOLDER / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def compare(pinned, today):
    """Of one section: what would break a user, and what is only new."""
    breaks = [f"{name} is gone" for name in pinned if name not in today]
    additions = []
    for name, fact in today.items():
        was, is_required = pinned.get(name), fact.endswith("required")
        if was is None and is_required and name.rpartition("(")[0] in pinned:
            breaks.append(f"{name} is new, and required")
        elif was is None or (was != fact and _has_become_optional(was, fact)):
            additions.append(name)
        elif was != fact:
            breaks.append(f"{name} was {was!r}, and is {fact!r}")
    return breaks, additions


def _has_become_optional(was, fact):
    return was.endswith("required") and fact.startswith(was.removesuffix("required") + "default")
