"""What a release has stored must open in every later one. These bytes are never regenerated."""

import json

import pytest

import weightwire as ww
from tests.support.files import write_files
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache

RECORD = {"format": 1, "model": "s3://bucket/model", "version": "v", "files": {"a/é": 5}}
JOURNAL = bytes.fromhex(
    "57574a4c01000000a1eef670173c4b22ce85b3c9d712666d0000000000000000fddc625c55e85595"
)


def entry_in(folder, record=RECORD, journal=JOURNAL, data=b"hello"):
    work = {"entry.json": json.dumps(record).encode(), "journal": journal}
    write_files(folder / "entry/.weightwire", work)
    write_files(folder / "entry", {"a/é": data})
    ((entry, in_use),) = Cache(Settings.gather({"cache_dir": folder})).survey()
    assert (entry.model, entry.nbytes, in_use) == ("s3://bucket/model", 5, False)
    return entry


def test_a_cache_of_format_1_opens_and_is_checked(tmp_path):
    assert entry_in(tmp_path).damaged() == []
    assert entry_in(tmp_path, data=b"jello").damaged() == ["a/é"]


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(ww.InvalidInput, match="format 2: upgrade"):
        entry_in(tmp_path, record=RECORD | {"format": 2})
    with pytest.raises(ww.InvalidInput, match="format 2: upgrade"):
        entry_in(tmp_path, journal=b"WWJL\2\0\0\0").damaged()
