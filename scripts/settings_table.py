"""Rewrite the tables of settings and of aliases. Usage: settings_table.py SETTINGS MIGRATING"""

import dataclasses
import re
import sys
from pathlib import Path

from weightwire.aliases import ALL_OTHERS, ROWS
from weightwire.settings import Settings

BEGIN, END = "<!-- `make docs` writes from here -->\n", "<!-- to here -->\n"


def settings_table():
    return "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(
        f"| `{field.name}` | {field.metadata['shown']} | {field.metadata['meaning']} |\n"
        for field in dataclasses.fields(Settings)
    )


def aliases_table():
    lines = ["| Variable | Stands for | Note |", "|---|---|---|"]
    for row in ROWS:
        names = (", else " if row.setting else ", ").join(f"`{name}`" for name in row.names)
        lines.append(f"| {names} | {row.equivalent} | {row.note} |")
    lines.append(f"| All others |  | {ALL_OTHERS} |")
    return BEGIN + "\n" + "\n".join(lines) + "\n\n" + END


def rewrite(page, pattern, table, needs):
    text, found = re.subn(pattern, lambda _: table, page.read_text())
    if found != 1:
        sys.exit(f"{page} must have {needs}")
    page.write_text(text)


settings, migrating = map(Path, sys.argv[1:])
rewrite(settings, r"\| Setting .*\n(\|.*\n)*", settings_table(), "one table with a Setting column")
rewrite(migrating, f"(?s){BEGIN}.*?{END}", aliases_table(), f"the lines {BEGIN!r} and {END!r}")
