"""Rewrite the table in a page from `weightwire.settings`. Usage: settings_table.py PAGE"""

import dataclasses
import re
import sys
from pathlib import Path

from weightwire.settings import Settings

rows = ["| Setting | Default | Meaning |\n", "|---|---|---|\n"] + [
    f"| `{field.name}` | {field.metadata['shown']} | {field.metadata['meaning']} |\n"
    for field in dataclasses.fields(Settings)
]
page = Path(sys.argv[1])
text, found = re.subn(r"\| Setting .*\n(\|.*\n)*", lambda _: "".join(rows), page.read_text())
if found != 1:
    sys.exit(f"{page} must have one table that starts with a Setting column")
page.write_text(text)
