"""Each of ModelExpress's variables that is set, and what comes of it."""

import os
from collections.abc import Mapping

from weightwire.aliases import ALL_OTHERS, PREFIXES, ROW_OF, Row, given, peer_defaults, shown
from weightwire.cli.doctor.finding import Finding
from weightwire.settings import Choices, choose, shown_as


def check_variables(arguments: Mapping[str, object]) -> list[Finding]:
    choices = choose(arguments)
    names = sorted(name for name in os.environ if name.startswith(PREFIXES) and given(name))
    return [_check(name, choices) for name in names]


def _check(name: str, choices: Choices) -> Finding:
    """Only an alias's value is shown. Any other could be a secret."""
    if (row := ROW_OF.get(name)) is None:
        return Finding(name, "skip", ALL_OTHERS)
    if row.lacks(given(name)):
        return Finding(name, "warn", row.note, row.way_out)
    if not row.equivalent:
        return Finding(name, "skip", row.note)
    if name == "MX_METADATA_BACKEND" and _leaves_us_alone(choices):
        fix = "set WEIGHTWIRE_PEERS and WEIGHTWIRE_PORT, or WEIGHTWIRE_SERVER"
        return Finding(name, "warn", "Stock peers meet at that Service, but ours do not", fix)
    return _check_alias(name, row, choices)


def _leaves_us_alone(choices: Choices) -> bool:
    return peer_defaults().service is not None and not choices.values.keys() & {"peers", "server"}


def _check_alias(name: str, row: Row, choices: Choices) -> Finding:
    text = given(name)
    value = shown_as(row.setting, text) if row.setting else shown(text)
    stands = f"{value} stands for {row.equivalent}"
    winner = row.gives_way_to if row.gives_way_to in os.environ else ""
    if name in choices.ignored:
        why = choices.ignored[name].why
    elif (winner := winner or choices.origins.get(row.setting, "")) not in ("", name):
        winner = f"--{winner}" if winner == row.setting else winner
        return Finding(name, "skip", f"{stands}, but {winner} overrides it")
    else:
        try:
            if row.convert(text) is None:
                return Finding(name, "skip", f"{stands}, but changes nothing. {row.note}")
            return Finding(name, "ok", f"{stands}. {row.note}" if row.note else stands)
        except ValueError as error:
            why = str(error)
    return Finding(name, "warn", f"{stands}, but is ignored: {why}", "correct it, or unset it")
