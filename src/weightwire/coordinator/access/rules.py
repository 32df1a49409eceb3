"""The file of rules that the `access` setting names."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from weightwire.aliases.server import enforced_accounts
from weightwire.coordinator.access.callers import Caller
from weightwire.errors import InvalidInput
from weightwire.rotating import Rotating, parse_tokens, text_of
from weightwire.settings import Settings

_GRANT_SECONDS = 300.0
_REVIEW_SECONDS = 60.0
_MAX_SECONDS = 86400
_NOBODY: tuple[str, ...] = ()
_ACCOUNT = re.compile(r"[a-z0-9*-]+:[a-z0-9.*-]+")


class Rule(NamedTuple):
    rights: Caller
    tokens: Rotating[tuple[str, ...]] | None
    accounts: tuple[str, ...]  # Patterns of NAMESPACE:NAME.


class Rules(NamedTuple):
    rules: tuple[Rule, ...]
    audiences: tuple[str, ...]
    review_seconds: float
    grant_seconds: float


def rules_of(settings: Settings) -> Callable[[], Rules] | None:
    """Gives them as they are at each call. `None` if the token is all or nothing."""
    if settings.access:
        try:
            file = Rotating(settings.access, partial(parse, os.path.dirname(settings.access)))
        except ValueError as error:
            raise InvalidInput(f"The rules in {settings.access!r} are invalid: {error}") from None
        return lambda: file.value
    if (enforced := enforced_accounts()) is None:
        return None
    rule = Rule(Caller("", (), ("*",)), None, enforced.accounts)
    rules = Rules((rule,), enforced.audiences, enforced.cache_seconds, _GRANT_SECONDS)
    return lambda: rules


def parse(folder: str, data: bytes) -> Rules:
    """A key that is misspelt is an error, for it may have been meant to keep somebody out."""
    try:
        table = tomllib.loads(text_of(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _require_known(table, ("audiences", "grant_seconds", "review_seconds", "rules"))
    tables = table.get("rules", [])
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise ValueError("start each rule with [[rules]]")
    rules = []
    for number, each in enumerate(tables, 1):
        try:
            rules.append(_rule(folder, each))
        except ValueError as error:
            raise ValueError(f"in rule {number}, {error}") from None
    audiences = _strings(table, "audiences")
    if not audiences and any(rule.accounts for rule in rules):
        raise ValueError('service accounts need `audiences`, such as ["weightwire"]')
    return Rules(
        tuple(rules),
        audiences,
        _seconds(table, "review_seconds", _REVIEW_SECONDS, 0),
        _seconds(table, "grant_seconds", _GRANT_SECONDS, 1),
    )


def _rule(folder: str, table: Mapping[str, Any]) -> Rule:
    _require_known(table, ("token_file", "service_accounts", "read", "publish"))
    accounts, path = _strings(table, "service_accounts"), table.get("token_file", "")
    if not isinstance(path, str) or not (path or accounts):
        raise ValueError("say whom it is for, with a `token_file` or `service_accounts`")
    for account in accounts:
        if not _ACCOUNT.fullmatch(account):
            raise ValueError(f"write the account {account!r} as NAMESPACE:NAME")
    rights = Caller(f"The token of {path!r}", _strings(table, "read"), _strings(table, "publish"))
    if not (rights.reads or rights.publishes):
        raise ValueError("give patterns of models in `read` or `publish`")
    # Removing the file revokes it, which must stop neither a restart nor a change of other rules.
    tokens = Rotating(os.path.join(folder, path), parse_tokens, _NOBODY) if path else None
    return Rule(rights, tokens, accounts)


def _require_known(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table.keys() - keys:
        raise ValueError(f"there is no key {key!r}, only {', '.join(keys)}")


def _strings(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"`{key}` must be a list of strings that are not empty")
    return tuple(items)


def _seconds(table: Mapping[str, Any], key: str, default: float, least: float) -> float:
    value = table.get(key, default)
    if type(value) not in (int, float) or not least <= value <= _MAX_SECONDS:
        raise ValueError(f"`{key}` must be a number from {least} to {_MAX_SECONDS}")
    return float(value)
