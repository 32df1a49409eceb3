"""What a stock peer holds and where, from a trainer's JSON or a replica's descriptors, and back."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from weightwire.errors import InvalidInput
from weightwire.layout.columns import Ints, ints, padded
from weightwire.layout.dtypes import CODE_OF, DTYPES
from weightwire.layout.manifest import MAX_DIMENSIONS, Manifest
from weightwire.modelexpress.protocol.p2p_pb2 import TensorDescriptor

SCHEMA = "mx.reshard.shard_table.v1"
STORAGE_SUFFIX = ".__storage"  # A replica lists a strided tensor's whole storage, as bytes.


class Table(NamedTuple):
    """Each shard is contiguous."""

    manifest: Manifest
    address: Ints
    device: Ints
    digests: Sequence[str]  # Empty where a shard has none.

    def take(self, rows: Sequence[int]) -> "Table":
        which, digests = ints(rows), [self.digests[row] for row in rows]
        return Table(self.manifest.untied(which), self.address[which], self.device[which], digests)

    def tied(self) -> "Table":
        """With ties between the rows that are the same box in the same memory."""
        held, firsts = self.manifest, dict[tuple[int, ...], int]()
        columns = (held.dtype, held.ndim, held.global_shape, held.offset, held.shape)
        keys = np.column_stack((self.address, self.device, *columns)).tolist()
        tie = ints([firsts.setdefault(tuple(key), row) for row, key in enumerate(keys)])
        tie = np.where(held.shape.all(axis=1), tie, np.arange(len(tie)))
        return self._replace(manifest=replace(held, tie=tie))

    @property
    def is_digested(self) -> bool:
        return all(self.digests[row] for row in np.flatnonzero(self.manifest.own_bytes).tolist())


class Agent(NamedTuple):
    name: str
    endpoint: str  # Where NIXL hands out `metadata`.
    metadata: bytes


def parse_shard_table(text: bytes) -> tuple[Agent, Table]:
    try:
        document = json.loads(text)
        if document["schema"] != SCHEMA:
            raise ValueError(f"its schema is not {SCHEMA}")
        metadata = base64.b64decode(document["agent_meta_b64"], validate=True)
        agent = Agent(_text(document["agent_name"]), "", metadata)
        rows = [(tensor, shard) for tensor in document["tensors"] for shard in tensor["shards"]]
        if any(shard["agent_name"] != agent.name for _, shard in rows):
            raise ValueError("it lists the memory of another agent")
        return agent, _table_of(rows)
    except KeyError as error:
        raise InvalidInput(f"it has no {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidInput(str(error)[:200]) from None


def write_shard_table(agent: Agent, table: Table) -> bytes:
    held, addresses, devices = table.manifest, table.address.tolist(), table.device.tolist()
    shards = defaultdict(list)
    for row, name in enumerate(held.names):
        axes = held.ndim[row]
        shard = {"agent_name": agent.name, "device_id": devices[row], "addr": addresses[row]}
        shard["shard_offset"] = held.offset[row, :axes].tolist()
        shard["shape"] = held.shape[row, :axes].tolist()
        if held.shape[row].all():
            shards[name].append(shard | ({"digest": d} if (d := table.digests[row]) else {}))
    tensors = [
        {
            "name": name,
            "dtype": dtype_text(held, row),
            "elsize": int(held.itemsize[row]),
            "full_shape": held.tensor(row)[0],
            "shards": shards[name],
        }
        for name, row in held.row_of.items()
        if name in shards
    ]
    document = {
        "schema": SCHEMA,
        "agent_name": agent.name,
        "metadata_endpoint": agent.endpoint,
        "agent_meta_b64": base64.b64encode(agent.metadata).decode(),
        "tensors": tensors,
    }
    return json.dumps(document, separators=(",", ":")).encode()


def table_of_descriptors(descriptors: Sequence[TensorDescriptor]) -> Table:
    """Shapes are not sent, so each tensor is flat."""
    names, codes = [each.name for each in descriptors], [_code(each.dtype) for each in descriptors]
    sizes = [divmod(d.size, DTYPES[c].itemsize) for d, c in zip(descriptors, codes, strict=True)]
    if len(set(names)) < len(names) or any(rest or count >> 62 for count, rest in sizes):
        raise InvalidInput("it lists a name twice, or a size that its dtype cannot have")
    manifest = Manifest.of_whole(names, codes, [[count] for count, _ in sizes])
    manifest.validate()
    addresses, devices = [d.addr for d in descriptors], [d.device_id for d in descriptors]
    return Table(manifest, _addresses(addresses), ints(devices), [""] * len(names))


def dtype_text(manifest: Manifest, row: int) -> str:
    return f"torch.{DTYPES[manifest.dtype[row]].name}"


def _table_of(rows: Sequence[tuple[Any, Any]]) -> Table:
    wholes = [tensor["full_shape"] for tensor, _ in rows]
    offsets, shapes = [s["shard_offset"] for _, s in rows], [s["shape"] for _, s in rows]
    addresses, devices = [s["addr"] for _, s in rows], [s["device_id"] for _, s in rows]
    numbers = list(chain(*wholes, *offsets, *shapes, addresses, devices))
    if {*map(type, numbers)} - {int} or min(numbers, default=0) < 0:
        raise ValueError("a shape, an offset or an address is not a whole number")
    if not list(map(len, wholes)) == list(map(len, offsets)) == list(map(len, shapes)):
        raise ValueError("a shard has other dimensions than its tensor")
    if max(map(len, wholes), default=0) > MAX_DIMENSIONS:  # Before every row is made that wide.
        raise ValueError(f"a tensor has over {MAX_DIMENSIONS} dimensions")
    names, codes = [_text(t["name"]) for t, _ in rows], [_code(t["dtype"]) for t, _ in rows]
    whole = Manifest.of_whole(names, codes, wholes)
    manifest = replace(
        whole,
        offset=padded(ints(list(chain(*offsets))), whole.ndim, 0),
        shape=padded(ints(list(chain(*shapes))), whole.ndim, 1),
    )
    manifest.validate()
    if manifest.itemsize.tolist() != [tensor["elsize"] for tensor, _ in rows]:
        raise ValueError("an `elsize` is not that of its dtype")
    digests = [_text(shard.get("digest") or "") for _, shard in rows]
    return Table(manifest, _addresses(addresses), ints(devices), digests)


def _addresses(values: Sequence[int]) -> Ints:
    """Intel's GPUs set a pointer's top bit. Sums wrap around alike with a sign and without."""
    return np.array(values, dtype=np.uint64).view(np.int64)


def _code(dtype: object) -> int:
    if (code := CODE_OF.get(_text(dtype).removeprefix("torch."))) is None:
        raise InvalidInput(f"its dtype {str(dtype)[:80]!r} is not supported")
    return code


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name, dtype or digest is not a string")
    return value
