"""`status` and `retire`, which talk to the coordinator alone."""

import json
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime

from weightwire.cli.output import say, say_json, say_table
from weightwire.errors import NotFound
from weightwire.protocol.coordinator_pb2 import Version
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.names import checked_name, show
from weightwire.settings import Settings
from weightwire.telemetry import format_bytes

_PATIENCE_SECONDS = 2.5  # Somebody is waiting at a terminal.


def listed_versions(settings: Settings, model: str = "") -> Sequence[Version]:
    with closing(DirectoryClient(settings)) as directory:
        return directory.list(model, _PATIENCE_SECONDS)


def show_status(server: str | None, as_json: bool) -> None:
    settings = Settings.gather({"server": server})
    versions = listed_versions(settings)
    if as_json:
        say_json({"server": str(settings.server), "versions": list(map(_as_json, versions))})
    elif not versions:
        say(f"The coordinator at {settings.server} lists no versions.")
    else:
        rows = [["MODEL", "VERSION", "SIZE", "HOLDER", "ADDRESS", "TRANSPORTS"]]
        for version in versions:
            name = version.record.name
            label = f"{name.version} ({name.variant})" if name.variant else name.version
            start = [name.model, label, format_bytes(version.record.nbytes)]
            holders = [[h.name, h.address, ",".join(h.transports)] for h in version.holders]
            rows += [start + holder for holder in holders or [["none", "", ""]]]
        say_table(rows)


def retire_version(server: str | None, model: str, version: str) -> None:
    settings, name = Settings.gather({"server": server}), checked_name(model, version)
    if not any(v.record.name.version == version for v in listed_versions(settings, model)):
        raise NotFound(f"There is no {show(name)}: `weightwire status` lists those that there are")
    with closing(DirectoryClient(settings)) as directory:
        directory.retire(model, version, _PATIENCE_SECONDS)
    say(f"Retired {show(name)}.")


def _as_json(version: Version) -> dict[str, object]:
    record = version.record
    return {
        "model": record.name.model,
        "version": record.name.version,
        "variant": record.name.variant,
        "nbytes": record.nbytes,
        "completed": datetime.fromtimestamp(record.stamp / 1e9, UTC).isoformat(),
        "metadata": json.loads(record.metadata_json or "{}"),
        "holders": [
            {
                "name": h.name,
                "address": h.address,
                "transports": list(h.transports),
                "nbytes": h.nbytes,
            }
            for h in version.holders
        ],
    }
