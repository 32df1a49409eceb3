"""Records what is new: `python -m tests.release.record`.

It makes the recordings that are missing and never one that is there, adds new names to the pins
unless something is broken, and rewrites their list in docs/api.md. Recording the stores needs the
servers of `make test-cluster`.
"""

import os
import re
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tests.conftest  # noqa: F401  It keeps this process to loopback, and from the user's settings.
from tests.release.pins import ledger, manual
from tests.release.pins.sections import RECORDS
from tests.release.recorded import common, coordinator, engines, files, pair, peers, stores, values
from weightwire.fabric.machine import machine_id

RECORDERS = {
    "schemas.binpb": common.record_schemas,
    "values.json": values.record,
    "peers.json": peers.record,
    "coordinator.json": coordinator.record,
    "engines.json": engines.record,
    "pair.json": pair.record,
    "files": files.record,
    "stores": stores.record,
}


def make_missing_recordings():
    common.FOLDER.mkdir(exist_ok=True)
    with mock.patch.object(Path, "read_text", return_value="recorder"):
        machine_id()  # It is remembered.
    for name, record in RECORDERS.items():
        if not (path := common.FOLDER / name).exists():
            record(path)
            require_nothing_of_this_machine(path)
            print(f"Recorded {name}.")


def require_nothing_of_this_machine(recording):
    own = (f"{socket.gethostname()}-{os.getpid()}", f"{tempfile.gettempdir()}/", str(Path.cwd()))
    for path in filter(Path.is_file, [recording, *recording.rglob("*")]):
        data = path.read_bytes()
        data += bytes.fromhex(b"".join(re.findall(rb'"((?:[0-9a-f]{2})+)"', data)).decode())
        if found := [text for text in own if text.encode() in data]:
            sys.exit(f"{path} has {found}: remove it, and keep that out")


def extend_pins():
    for name, sections in RECORDS.items():
        record = ledger.read(name)
        for section, gather in sections.items():
            breaks, additions = ledger.compare(record.get(section, {}), today := gather())
            if breaks:
                sys.exit("Users of a release depend on these:\n" + "\n".join(breaks))
            record[section] = today
            print(f"{section}: {len(additions)} added.")
        ledger.write(name, record)
    manual.PAGE.write_text(manual.page_as_it_should_be())


if __name__ == "__main__":
    make_missing_recordings()
    extend_pins()
