"""The list of public names in docs/api.md, from the record."""

import re
from collections import defaultdict

from tests.release.pins import ledger
from tests.release.pins.python import ROOT
from tests.release.recorded import engines

PAGE = ROOT / "docs/api.md"

_BEGIN, _END = "<!-- tests.release.record writes from here -->\n", "<!-- to here -->\n"
_PAGES = {
    "compile_caches": "compile-caches.md#without-an-engine",
    "fleet": "engines.md#live-updates",
    "megatron": "adapters.md#megatron",
    "modelexpress": "migrating.md#a-mixed-fleet",
    "transformers": "adapters.md#transformers",
}


def page_as_it_should_be():
    before, rest = PAGE.read_text().split(_BEGIN)
    return f"{before}{_BEGIN}{_lists(ledger.read('public'))}\n{_END}{rest.split(_END)[1]}"


def _lists(record):
    chart = {
        re.sub(r"\((.*)\)", r".\1", name).removeprefix("values.")
        for name in record["chart"]
        if name.endswith(")")
    }
    leaves = sorted(n for n in chart if not any(m.startswith((f"{n}.", f"{n}[")) for m in chart))
    keys = defaultdict(list)
    for name in record["json"]:
        keys[name.partition(": ")[0]].append(name.partition(": ")[2])
    flags = _grouped(name for name in record["commands"] if "#" not in name)
    metrics = (
        name.removeprefix("weightwire_") + fact.partition(" ")[2].replace("{}", "")
        for name, fact in record["metrics"].items()
    )
    routes = _grouped(record["routes"])
    routes |= {
        f"{name}, as `fleet` uses them while it is awake": paths
        for name, paths in engines.routes().items()
    }
    configuration = {
        "[Settings](settings.md), each also as `WEIGHTWIRE_NAME`": [
            name for name in record["settings"] if name.islower()
        ],
        "[ModelExpress's variables](migrating.md#variables) for them": record["aliases"],
        "[The chart's values](operations.md#values)": _nested(leaves),
    }
    tables = {
        "`weightwire.integrations`": {
            f"[`{module}`]({page})": _entry_points(record["python"], module)
            for module, page in _PAGES.items()
        },
        "[Installing](commands.md#installing), [engines](engines.md), [verl](verl.md)": _grouped(
            record["plug-ins"]
        ),
        "[Command](commands.md)": {f"`{name}`": some for name, some in flags.items()},
        "Configuration": configuration,
        "JSON of": {
            name if name.startswith("a ") else f"`{name}`": _nested(paths)
            for name, paths in keys.items()
        },
        "[HTTP routes](page.md#routes) of": routes,
        "[Monitoring](monitoring.md)": {"Metrics, after `weightwire_`": list(metrics)}
        | _grouped(record["words"]),
    }
    return "".join(
        f"\n| {head} | Names |\n|---|---|\n"
        + "".join(f"| {row} | `{'`, `'.join(names)}` |\n" for row, names in rows.items())
        for head, rows in tables.items()
    )


def _grouped(names):
    groups = defaultdict(list)
    for found in filter(None, (re.fullmatch(r"(.*)\((.*)\)", name) for name in names)):
        groups[found[1]].append(found[2])
    return groups


def _nested(paths):
    """`a.b` and `a.c` become `a{b, c}`."""
    below = defaultdict(list)
    for path in paths:
        name, _, rest = path.partition(".")
        below[name] += [rest] if rest else []
    return [
        name.removesuffix("[]") + (f"{{{', '.join(_nested(rest))}}}" if rest else "")
        for name, rest in below.items()
        if f"{name}[]" not in below
    ]


def _entry_points(facts, module):
    prefix = f"weightwire.integrations.{module}."
    ours = {n.removeprefix(prefix): fact for n, fact in facts.items() if n.startswith(prefix)}
    taken = _grouped(ours)
    shown = []
    for name, fact in ours.items():
        if fact in ("function", "method") or (fact == "class" and name in taken):
            shown.append(f"{name}({', '.join(taken[name])})")
        elif (
            fact in ("class", "attribute")
            and "{}({})".format(*name.partition(".")[::2]) not in ours
        ):
            shown.append(name)
    return _nested(shown)
