"""A file of rules, with a token for each of a few callers."""

import json
import os

from weightwire import rotating

ADMIN = "the coordinator's own"
RIGHTS = {
    "trainer": {"publish": ["policy*"]},
    "worker": {"read": ["policy*"]},
    "neighbour": {"publish": ["other"]},
}


def replace(path, text):
    """As a kubelet does."""
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def as_toml(table):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def write_rules(folder, rights=RIGHTS, **top):
    """Each caller's token is its name. Returns the settings of a coordinator."""
    text = as_toml(top)
    for name, rule in rights.items():
        replace(folder / name, name)
        text += "[[rules]]\n" + as_toml({"token_file": name, **rule})
    replace(folder / "rules.toml", text)
    return {"token": ADMIN, "access": folder / "rules.toml"}


def look_often(monkeypatch):
    monkeypatch.setattr(rotating, "LOOK_SECONDS", 0.01)
