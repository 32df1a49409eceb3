import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import shapes
from weightwire.errors import InvalidInput
from weightwire.layout.dtypes import DTYPES
from weightwire.layout.manifest import Manifest

SAMPLE = Manifest.of_whole(["a", "é", "c"], [11, 0, 8], [(2, 3), (), (0, 4, 1)])


@given(st.dictionaries(st.text(), st.tuples(st.integers(0, len(DTYPES) - 1), shapes), max_size=5))
def test_a_manifest_survives_the_wire(tensors):
    dtypes, sizes = ([entry[n] for entry in tensors.values()] for n in (0, 1))
    decoded = Manifest.decode(Manifest.of_whole(list(tensors), dtypes, sizes).encoded)
    assert {name: decoded.tensor(row) for row, name in enumerate(decoded.names)} == {
        name: (shape, DTYPES[code].name) for name, (code, shape) in tensors.items()
    }


@given(st.integers(0, len(SAMPLE.encoded) - 1), st.integers(1, 255), st.booleans())
def test_damage_is_refused_or_changes_the_digest(place, mask, cut):
    data = bytearray(SAMPLE.encoded)
    data[place] ^= mask
    with contextlib.suppress(InvalidInput):
        decoded = Manifest.decode(bytes(data[:place] if cut else data))
        assert not cut
        assert decoded.digest != SAMPLE.digest
        assert decoded.nbytes >= 0


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(InvalidInput, match="version 2, so upgrade"):
        Manifest.decode(struct.pack("<H", 2) + SAMPLE.encoded[2:])


def test_a_size_that_would_overflow_is_refused():
    with pytest.raises(InvalidInput, match="16 TiB"):
        Manifest.decode(Manifest.of_whole(["a"], [0], [(2**32, 2**32)]).encoded)


def test_too_many_shards_or_dimensions_are_refused(monkeypatch):
    with pytest.raises(InvalidInput, match="16 dimensions, not 17"):
        Manifest.of_whole(["a"], [0], [(1,) * 17]).validate()
    monkeypatch.setattr("weightwire.layout.manifest.MAX_SHARDS", 2)
    with pytest.raises(InvalidInput, match="can have 2 shards, not 3:"):
        Manifest.decode(SAMPLE.encoded)
