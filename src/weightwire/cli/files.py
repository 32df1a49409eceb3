"""`pull`, which fetches files, and `cache`, which looks after them."""

import dataclasses
import re
from datetime import UTC, datetime
from typing import Any

from weightwire.cli.output import note, say, say_json, say_table, showing_progress
from weightwire.client import connect
from weightwire.errors import Conflict, InvalidInput, NotFound, first_few
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache, Entry
from weightwire.telemetry import format_bytes

_Patterns = list[str] | None


def pull_files(
    uri: str,
    to: str | None,
    revision: str | None,
    patterns: tuple[_Patterns, _Patterns],
    as_json: bool,
    **settings: Any,
) -> None:
    """It serves while it reads, and then waits for those who have begun to follow it."""
    include, exclude = patterns
    with connect(**settings) as client:
        with showing_progress("Fetching"):
            holding = client.fetch(uri, to, revision=revision, include=include, exclude=exclude)
        if as_json:
            names = {"model": holding.model, "version": holding.version}
            files = {"path": str(holding.path), "files": list(holding.tensors)}
            say_json(names | files | {"report": dataclasses.asdict(holding.report)})
        else:
            count = f"{len(holding.tensors):,} file{'s' * (len(holding.tensors) != 1)}"
            note(f"{count} of {holding.model} version {holding.version}: {holding.report}")
            say(str(holding.path))


def list_entries(cache_dir: str | None, as_json: bool) -> None:
    cache = _cache(cache_dir)
    entries = cache.survey()
    if as_json:
        listed = [
            _facts(entry) | {"in_use": in_use, "complete": _is_complete(entry)}
            for entry, in_use in entries
        ]
        return say_json({"path": str(cache.root), "limit_bytes": cache.limit, "entries": listed})
    rows = [["MODEL", "VERSION", "SIZE", "FILES", "LAST USED", "STATE"]]
    for entry, in_use in entries:
        used = "now" if in_use else f"{datetime.fromtimestamp(entry.used_at):%Y-%m-%d %H:%M}"
        state = ("complete" if _is_complete(entry) else "incomplete") + ", in use" * in_use
        size, count = format_bytes(entry.nbytes), f"{len(entry.files):,}"
        rows.append([entry.model, entry.version, size, count, used, state])
    if entries:
        say_table(rows)
    total = format_bytes(sum(entry.nbytes for entry, _ in entries))
    say(f"{cache.root} has {total}, of at most {format_bytes(cache.limit)}.")


def remove_entries(
    cache_dir: str | None, model: str | None, version: str | None, everything: bool
) -> None:
    if everything == (model is not None):
        raise InvalidInput("Name a model to remove, or else pass --all")
    cache, kept = _cache(cache_dir), []
    for entry in _chosen(cache, model, version):
        if cache.remove(entry):
            say(f"Removed {_shown(entry)} ({format_bytes(entry.nbytes)}).")
        else:
            kept.append(_shown(entry))
    if kept and everything:
        say(f"Kept {first_few(kept)}, in use.")
    elif kept:
        raise Conflict(f"{first_few(kept)} is in use: stop the seed or the fetch that holds it")


def verify_entries(
    cache_dir: str | None, model: str | None, version: str | None, as_json: bool
) -> None:
    cache, results, spoiled = _cache(cache_dir), [], []
    for entry in _chosen(cache, model, version):
        damaged, missing = cache.verify(entry), entry.missing()
        results.append(_facts(entry) | {"damaged": damaged, "missing": missing})
        found = {"damaged": damaged, "missing": missing}
        problems = [f"{first_few(list(map(repr, n)))} {how}" for how, n in found.items() if n]
        spoiled += [_shown(entry)] * bool(problems)
        if not as_json:
            say(f"{_shown(entry)}: {'; '.join(problems) or 'intact'}")
    if as_json:
        say_json({"entries": results})
    elif not results:
        say(f"{cache.root} is empty.")
    if spoiled:
        raise InvalidInput(
            f"{first_few(spoiled)} is not intact: seed it again, which fetches only what is wrong, "
            "or use `weightwire cache remove`"
        )


def _cache(cache_dir: str | None) -> Cache:
    return Cache(Settings.gather({"cache_dir": cache_dir}))


def _chosen(cache: Cache, model: str | None, version: str | None) -> list[Entry]:
    name = None if model is None else model.removeprefix("hf://").rstrip("/")
    if name and not version and (pinned := re.fullmatch(r"([^:]+)@([0-9a-f]+)", name)):
        name, version = pinned.groups()
    chosen = [
        entry
        for entry, _ in cache.survey()
        if name in (None, entry.model) and entry.version.startswith(version or "")
    ]
    if name is not None and not chosen:
        what = f"version {version!r} of {name!r}" if version else repr(name)
        raise NotFound(f"{str(cache.root)!r} has no {what}: see `weightwire cache list`")
    return chosen


def _is_complete(entry: Entry) -> bool:
    return bool(entry.files) and not entry.missing()


def _shown(entry: Entry) -> str:
    return f"{entry.model} version {entry.version}"


def _facts(entry: Entry) -> dict[str, object]:
    return {
        "model": entry.model,
        "version": entry.version,
        "path": str(entry.path),
        "nbytes": entry.nbytes,
        "files": len(entry.files),
        "used_at": datetime.fromtimestamp(entry.used_at, UTC).isoformat(),
    }
