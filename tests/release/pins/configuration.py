"""What operators write: commands and their flags, settings, variables and the chart's values."""

import dataclasses
import json
import os
from unittest import mock

import typer.main

from tests.release.pins.python import ROOT
from weightwire.aliases import ROWS
from weightwire.cli.app import app
from weightwire.errors import InvalidInput
from weightwire.settings import Settings
from weightwire.settings.table import choose


def commands(path="weightwire", command=None):
    command = command or typer.main.get_command(app)
    facts = {path: "command"}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        need = "required" if each.required else f"default {each.default!r}"
        if each in arguments:  # Their names are only for the help.
            kind = "values" if each.nargs < 0 else "value"
            facts[f"{path}(#{arguments.index(each) + 1})"] = f"{kind}, {need}"
        else:
            kind = "switch" if each.is_flag else "values" if each.multiple else "value"
            facts |= {f"{path}({flag})": f"{kind}, {need}" for flag in each.opts}
    for name, below in getattr(command, "commands", {}).items():
        facts |= commands(f"{path} {name}", below)
    return facts


def settings():
    facts = {}
    for field in dataclasses.fields(Settings):
        is_plain = field.default and isinstance(field.default, str | int | float)
        facts[field.name] = f"default {field.default}" if is_plain else ""
        if _is_read(variable := f"WEIGHTWIRE_{field.name.upper()}"):
            facts[variable] = field.name
    return facts


def aliases():
    return {name: row.setting for row in ROWS if row.setting for name in row.names}


def chart_values(path="values", schema=None):
    schema = schema or json.loads((ROOT / "deploy/helm/weightwire/values.schema.json").read_text())
    facts = {f"{path}={choice}": "choice" for choice in schema.get("enum", ())}
    if "items" in schema:
        facts |= chart_values(f"{path}[]", schema["items"])
    for name, below in schema.get("properties", {}).items():
        # values.yaml has the defaults of all but what is in a list.
        is_required = "[]" in path and name in schema.get("required", ())
        need = "required" if is_required else "default"
        facts[path] = "object"
        facts[f"{path}({name})"] = f"{below.get('type', 'choice')}, {need}"
        facts |= chart_values(f"{path}.{name}", below)
    return facts


def _is_read(variable):
    """Whether it is taken or found invalid."""
    with mock.patch.dict(os.environ, {variable: "7"}):
        try:
            choices = choose({})
        except InvalidInput:  # There is no such file.
            return True
    return variable in (*choices.origins.values(), *choices.ignored)
