import json

import pytest

import weightwire as ww
from weightwire.modelexpress.protocol import tables


def test_a_shape_of_many_dimensions_is_refused_before_rows_are_made_that_wide():
    shard = {"agent_name": "a", "device_id": 0, "addr": 0}
    shard |= {"shard_offset": [0] * 1000, "shape": [1] * 1000}
    tensor = {"name": "w", "dtype": "uint8", "elsize": 1, "full_shape": [1] * 1000}
    table = {"schema": tables.SCHEMA, "agent_name": "a", "agent_meta_b64": ""}
    table["tensors"] = [tensor | {"shards": [shard]}]
    with pytest.raises(ww.InvalidInput, match="over 16 dimensions"):
        tables.parse_shard_table(json.dumps(table).encode())
