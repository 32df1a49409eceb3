"""`archive list`, `verify`, `prune` and `export`."""

import os
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightwire import storage
from weightwire.cli.output import note, say, say_json, say_table
from weightwire.client import Client
from weightwire.errors import InvalidInput, NotFound, WeightwireError, first_few
from weightwire.protocol.names import check_text, checked_name, decode_metadata, show
from weightwire.settings import Settings, parse_seconds, parse_size
from weightwire.storage.archive import keys, upkeep
from weightwire.storage.archive.records import Commit
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import UNANSWERED_SECONDS, Retrier
from weightwire.storage.vaults import open_vault
from weightwire.telemetry import format_bytes
from weightwire.transfer.node import Node
from weightwire.transfer.verbs import export

_WEIGHTS = [
    "*.safetensors",
    "*.index.json",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.gguf",
    "*.ckpt",
    "*.h5",
    "*.msgpack",
    "*.onnx",
    "*/*",
]


class Opened:
    def __init__(self, uri: str | None) -> None:
        self.settings = Settings.gather({"archive": uri})
        if not self.settings.archive:
            raise InvalidInput("Name the archive with --archive, or in WEIGHTWIRE_ARCHIVE")
        self.archive = Archive(self.settings.archive)
        self.retrier = Retrier(
            self.settings.timeout, self.settings.stall_timeout, UNANSWERED_SECONDS
        )

    def model_keys(self, model: str | None) -> list[str]:
        present = self.archive.model_keys(self.retrier)
        if model is None:
            return present
        if (key := keys.of_model(check_text("model", model))) not in present:
            raise self.lacks(f"model {model!r}")
        return [key]

    def survey(self, model: str | None) -> tuple[list[Commit], list[str]]:
        """The versions by model, oldest first, and what is wrong with any that cannot be read."""
        found = [self.archive.listed(key, self.retrier) for key in self.model_keys(model)]
        commits = sorted((c for some, _ in found for c in some), key=lambda commit: commit.model)
        return commits, [str(error) for _, errors in found for error in errors]

    def lacks(self, what: str) -> NotFound:
        return NotFound(
            f"The archive {self.archive.uri!r} has no {what}: `weightwire archive list` shows what "
            "it has"
        )


def list_versions(uri: str | None, model: str | None, as_json: bool) -> None:
    opened = Opened(uri)
    described = list(map(_describe, opened.survey(model)[0]))
    if as_json:
        return say_json({"archive": opened.archive.uri, "versions": described})
    if not described:
        return say(f"The archive {opened.archive.uri} has no versions.")
    rows = [
        [
            each["model"],
            each["version"] + (f" ({each['variant']})" if each["variant"] else ""),
            each["published"],
            str(each["ranks"]),
            format_bytes(each["nbytes"]),
            format_bytes(each["stored_bytes"]),
            "whole" if each["whole"] else f"delta of {each['base']}",
        ]
        for each in described
    ]
    say_table([["MODEL", "VERSION", "PUBLISHED", "RANKS", "SIZE", "STORED", "FORM"], *rows])


def verify_versions(uri: str | None, model: str | None, version: str | None, as_json: bool) -> None:
    opened = Opened(uri)
    commits, faults = opened.survey(model)
    if version is not None:
        name = checked_name(model, version)
        opened.archive.find(name, opened.retrier)  # Raises if it is the one that is damaged.
        commits, faults = [commit for commit in commits if commit.version == version], []
    if not (commits or faults):
        raise opened.lacks("versions" if version is None else f"version {version!r}")
    results = []
    for commit in commits:
        try:
            upkeep.verify(opened.archive, commit, opened.retrier)
            fault = None
        except WeightwireError as error:
            faults.append(fault := str(error))
        results.append(_describe(commit) | {"fault": fault})
        if not as_json:
            say(f"{'FAILED' if fault else 'ok'}: {show(commit.name)}" + f". {fault}" * bool(fault))
    if as_json:
        say_json({"archive": opened.archive.uri, "versions": results, "faults": faults})
    if faults:
        raise InvalidInput(f"{len(faults)} of its versions cannot be read. {faults[0]}")


def prune_versions(
    uri: str | None, model: str | None, keep: int, grace: str | None, dry_run: bool, as_json: bool
) -> None:
    opened = Opened(uri)
    try:
        seconds = upkeep.GRACE_SECONDS if grace is None else parse_seconds(grace, allow_zero=True)
    except ValueError as error:
        raise InvalidInput(f"--grace {grace!r} is invalid: {error}") from None
    results = [
        upkeep.prune(opened.archive, key, keep, seconds, opened.retrier, dry_run=dry_run)
        for key in opened.model_keys(model)
    ]
    removed = [commit for each in results for commit in each.removed]
    bases = [commit for each in results for commit in each.bases]
    nbytes = sum(each.nbytes for each in results)
    if as_json:
        lists = {"removed": list(map(_describe, removed)), "bases": list(map(_describe, bases))}
        return say_json({**lists, "freed_bytes": nbytes, "dry_run": dry_run})
    for commit in removed:
        say(f"{'Would remove' if dry_run else 'Removed'} {show(commit.name)}.")
    if bases:
        say(f"Kept as bases of later versions: {first_few([repr(c.version) for c in bases])}.")
    say(f"{'Would free' if dry_run else 'Freed'} {format_bytes(nbytes)}.")


def export_version(
    uri: str | None,
    model: str,
    version: str,
    to: str,
    files_from: str | None,
    file_size: str | None,
    as_json: bool,
) -> None:
    opened, name = Opened(uri), checked_name(model, version)
    folder = storage.local_path(to, "a local folder").absolute()
    try:
        file_bytes = export.FILE_BYTES if file_size is None else parse_size(file_size)
    except ValueError as error:
        raise InvalidInput(f"--file-size {file_size!r} is invalid: {error}") from None
    if (commit := opened.archive.find(name, opened.retrier)) is None:
        raise opened.lacks(show(name))
    export.require_room(folder)
    if files_from is not None:
        _copy_other_files(opened, files_from, folder)
    node = Node(opened.settings)
    try:
        files = export.export(node, opened.archive, commit, folder, file_bytes)
    finally:
        node.close(0)
    if not (folder / export.CONFIG).exists():
        note(f"It has no {export.CONFIG}: copy the model's there, or export with --files-from.")
    say_json({"path": str(folder), "files": files}) if as_json else say(str(folder))


def _copy_other_files(opened: Opened, uri: str, folder: Path) -> None:
    """Any that the folder already has stay as they are."""
    target = open_vault(folder)
    with Client(opened.settings) as client, TemporaryDirectory() as scratch:
        fetched = client.fetch(uri, scratch, exclude=_WEIGHTS, serve=False).tensors
        for name, path in fetched.items():
            if not os.path.lexists(folder / name):
                target.put(name, [data := path.read_bytes()], len(data), opened.retrier)


def _describe(commit: Commit) -> dict[str, Any]:
    published = datetime.fromtimestamp(commit.stamp // 10**9, UTC)
    return {
        "model": commit.model,
        "version": commit.version,
        "variant": commit.variant,
        "published": published.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "ranks": len(commit.parts),
        "nbytes": commit.nbytes,
        "stored_bytes": sum(part.stored_bytes for part in commit.parts),
        "whole": all(part.is_whole for part in commit.parts),
        "base": commit.base if any(part.has_delta for part in commit.parts) else None,
        "metadata": decode_metadata(commit.metadata),
    }
