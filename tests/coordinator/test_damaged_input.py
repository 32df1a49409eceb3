"""What `make fuzz` has found."""

import struct
from contextlib import closing

import pytest

import weightwire as ww
from weightwire.coordinator.access import rules
from weightwire.coordinator.directory.service import Directory
from weightwire.coordinator.stores import redis_url
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.memory import MemoryStore
from weightwire.coordinator.stores.mirrored.formats import Form, Pulse, Stored
from weightwire.coordinator.stores.mirrored.values import Values
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import encode_metadata


@pytest.mark.parametrize("metadata", ["x", "[]", '{"a": NaN}', "[" * 9000], ids=range(4))
def test_metadata_that_would_spoil_everybodys_list_is_refused(metadata):
    record = pb.Record(name=pb.Name(model="m", version="1"), content="c", metadata_json=metadata)
    with closing(MemoryStore()) as store, pytest.raises(ww.InvalidInput, match="JSON object"):
        Directory(store, 24).announce(pb.AnnounceRequest(record=record))


@pytest.mark.parametrize("depth", [65, 5000])
def test_metadata_that_is_too_deep_is_refused_where_it_is_published(depth):
    metadata = {}
    for _ in range(depth):
        metadata = {"a": metadata}
    with pytest.raises(ww.InvalidInput, match="JSON object"):
        encode_metadata(metadata)


def test_a_frame_that_claims_exabytes_is_only_damaged():
    frame = b"\x28\xb5\x2f\xfd\xc0\x00" + struct.pack("<Q", 2**60) + b"\x01\x00\x00"
    with pytest.raises(ValueError, match="over 1 GiB"):
        Pulse.decode(frame)
    with pytest.raises(StoreError, match="damaged"):
        Values(None).unpack(Form.ZSTD, frame)


def test_an_entry_that_ends_inside_its_key_is_damaged():
    with pytest.raises(ValueError, match="cut short"):
        Stored.decode(Stored("key", 1, 1, 0, 0, Form.PLAIN, b"").encode()[:-1])


def test_a_password_that_is_no_utf8_is_refused():
    with pytest.raises(ww.InvalidInput, match="percent-encoded"):
        redis_url.parse_url("redis://:\udcff@127.0.0.1")


def test_rules_that_are_nested_deeply_are_invalid():
    with pytest.raises(ValueError, match="nested too deeply"):
        rules.parse("", b"audiences = " + b"[" * 5000)
