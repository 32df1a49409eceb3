"""The stores of 0.1.0. tests/coordinator/cluster puts the last two into real servers."""

import base64
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import weightwire as ww
from tests.release.recorded.common import load, without_additions
from tests.release.recorded.stores import contents, coordinator_on, restore_sqlite
from weightwire.coordinator.stores.mirrored.formats import Form, Pulse, Stored, name_of


def test_a_coordinator_goes_on_from_the_sqlite_file(tmp_path):
    expected = load("stores/sqlite")["contents"]
    with coordinator_on(restore_sqlite(tmp_path)) as settings:
        assert without_additions(contents(settings), expected) == expected


def test_a_later_sqlite_file_is_refused_and_left_alone(tmp_path):
    path = Path((url := restore_sqlite(tmp_path)).removeprefix("sqlite://"))
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(ww.InvalidInput, match=r"format 2.*upgrade"):
        ww.serve(store=url)
    assert path.read_bytes() == before


def in_redis():
    objects = load("stores/redis")["hashes"]["recorded:objects"]
    return {name: bytes.fromhex(text)[18:] for name, text in objects.items()}


def in_kubernetes():
    objects = load("stores/kubernetes")["objects"]
    return {each["metadata"]["name"]: base64.b64decode(each["spec"]["data"]) for each in objects}


@pytest.mark.parametrize("read", [in_redis, in_kubernetes])
def test_entries_and_pulses_are_read_and_written_as_they_were(read):
    entries = {name: data for name, data in read().items() if name.startswith("entry-")}
    decoded = list(map(Stored.decode, entries.values()))
    assert {name_of(each.key): each.encode() for each in decoded} == entries
    assert {each.form for each in decoded} >= {Form.PLAIN, Form.ZSTD, Form.PARTS}
    assert "records/org%2FPolicy/step%201//" in {each.key for each in decoded}
    (pulse,) = (Pulse.decode(data) for name, data in read().items() if name.startswith("pulse-"))
    assert Pulse.decode(pulse.encode()) == pulse
