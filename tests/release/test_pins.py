"""Nothing that has been released changes. CONTRIBUTING.md says how to record an addition."""

import re
import tomllib

import pytest
import yaml
from typer.testing import CliRunner

import weightwire as ww
from tests.release.pins import ledger, manual
from tests.release.pins.python import ROOT
from tests.release.pins.sections import RECORDS
from weightwire.cli.app import app

EXTEND = "run `python -m tests.release.record`"


@pytest.mark.parametrize(("record", "section"), [(r, s) for r in RECORDS for s in RECORDS[r]])
def test_it_is_as_released(record, section):
    breaks, additions = ledger.compare(ledger.read(record)[section], RECORDS[record][section]())
    assert breaks == [], "users of a release depend on these"
    assert additions == [], f"if these are meant to be public, {EXTEND}"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, (0, 0)),
        ({"f(b)": None}, (1, 0)),
        ({"f(b)": "keyword, default 2"}, (1, 0)),
        ({"f(b)": "keyword, required"}, (1, 0)),
        ({"f(a)": "position 1, required"}, (1, 0)),
        ({"f(c)": "keyword, required"}, (1, 0)),
        ({"f(c)": "keyword, default 1"}, (0, 1)),
        ({"f(a)": "position 0, default 1"}, (0, 1)),
        ({"g": "function", "g(a)": "position 0, required"}, (0, 2)),
    ],
)
def test_a_break_is_told_from_an_addition(change, expected):
    pinned = {"f": "function", "f(a)": "position 0, required", "f(b)": "keyword, default 1"}
    today = {name: fact for name, fact in (pinned | change).items() if fact}
    assert tuple(map(len, ledger.compare(pinned, today))) == expected


def test_the_manual_lists_every_public_name():
    page = manual.PAGE.read_text()
    assert page == manual.page_as_it_should_be(), EXTEND
    words = {word for name in ledger.read("public")["python"] for word in re.findall(r"\w+", name)}
    assert words - set(re.findall(r"\w+", page)) == set()


def test_the_package_the_command_the_chart_and_the_changelog_have_one_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/weightwire/Chart.yaml").read_text())
    newest = re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[1]
    printed = CliRunner().invoke(app, ["--version"]).stdout.strip()
    assert {chart["version"], chart["appVersion"], newest, printed} == {ww.__version__}
    built_from = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["version"]
    assert (ROOT / built_from["path"]).samefile(ww.__file__)
