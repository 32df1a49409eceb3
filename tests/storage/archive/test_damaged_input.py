"""What `make fuzz` has found: files that pass their checksums, and yet make no sense."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import zstandard

from weightwire.layout.columns import ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import XXH3
from weightwire.storage.archive.index import Index
from weightwire.storage.archive.records import Commit, Damaged, Part

PART = Part("c", "00", "f", "0/index", "sum", 8, True, False, [], 0)
COMMIT = Commit("m", "1", "", "c", 7, 8, "", "", "", [["00", "c"]], False, "", [1, 2], "0", [PART])


@pytest.mark.parametrize(
    "change",
    [
        {"model": "\ud800"},
        {"stamp": 10**30},
        {"metadata": "null"},
        {"metadata": '{"a": NaN}'},
        {"config": "{"},
        {"shares": [["zz", "c"]]},
        {"shares": [["00"]]},
        {"shares": [True]},
        {"attempts": []},
        {"parts": []},
        {"parts": [replace(PART, needs=[[]])]},
    ],
    ids=ascii,
)
def test_a_record_is_checked_as_it_is_read(change):
    assert Commit.decode(COMMIT.encode(), "it") == COMMIT
    with pytest.raises(Damaged):
        Commit.decode(replace(COMMIT, **change).encode(), "it")


def index_of(size, offset):
    manifest, digests = Manifest.of_whole(["a"], [1], [[size]]), np.zeros(1, dtype=np.uint64)
    return Index(manifest, XXH3, digests, "whole", ints([offset]), None).encode()


def test_an_index_that_claims_terabytes_takes_no_memory():
    packed = index_of(2**43, 0)
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            Index.decode(packed, "it")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_an_offset_that_would_overflow_or_a_deep_header_is_damage():
    assert Index.decode(index_of(8, 0), "it").row_offsets.tolist() == [0]
    deep = zstandard.compress(ints([9000]).tobytes() + b"[" * 9000)
    for packed in (index_of(8, 2**63 - 1), deep):
        with pytest.raises(Damaged):
            Index.decode(packed, "it")
