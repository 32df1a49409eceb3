"""Manifests, selections, patches, and the tables of ModelExpress."""

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from tests.reliability.fuzz.base import Target, each, target
from tests.support.canned import framed
from weightwire.errors import InvalidInput
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.dtypes import CODE_OF
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import plan_for
from weightwire.layout.slices import Slices
from weightwire.layout.survey import catalog_of
from weightwire.memory.patches import apply_patches, diff_runs
from weightwire.modelexpress.protocol import p2p_pb2, tables
from weightwire.protocol import peer_pb2, selections
from weightwire.transfer.deltas.patches import cut_from_blocks

CODES = [CODE_OF[name] for name in ("bfloat16", "float32", "uint8", "int64")]
WHOLE = Manifest.of_whole(["a", "b.0", "empty", "step"], CODES, [[8, 6], [2, 3, 4], [0], []])
SHARDED = Manifest(
    ("w", "w", "tied", "tied"),
    *map(ints, ([CODES[0]] * 4, [2] * 4, [0, 1, 0, 1], [[8, 6]] * 4)),
    *map(ints, ([[0, 0], [0, 2]] * 2, [[8, 2], [8, 4]] * 2)),
)
SLICES = Slices(
    *map(ints, ([0, 1], [[1, 2, 0], [0, 1, 1]], [[3, 4, 1], [2, 2, 2]], [1, 0], [9, 8]))
)
_PLANNED_BYTES = 1 << 30  # A plan may be as large as its job, and a manifest may claim 16 TiB.
_GUARD = 4096


def runs_of(*arrays):
    return ints([(array.ctypes.data, array.nbytes) for array in arrays])


@target
def manifest():
    def check(head, names):
        data = head[:8] + len(names).to_bytes(8, "little") + head[16:] + names
        held = Manifest.decode(data if names else head)
        again = Manifest.decode(Manifest.encoded.func(held))
        assert again.names == held.names and np.array_equal(again.shape, held.shape)
        if held.nbytes <= _PLANNED_BYTES:
            catalog = catalog_of(held, alone=True)
            plan = plan_for(needs_of(catalog, catalog, False, False), [held])
            assert plan.wanted_bytes.sum() == catalog.nbytes and not len(plan.gaps.row)

    def seed(held):
        return held.encoded[: (at := held.encoded.rindex(b"["))], held.encoded[at:]

    return Target(check, [seed(WHOLE), seed(SHARDED), (WHOLE.encoded, b"")])


@target
def selection():
    held = Manifest.of_whole(["a", "b", "c"], CODES[:3], [[900, 700], [2, 3, 4], [5]])

    def check(blocks, slices, word):
        message = peer_pb2.Selection(block_ranges=blocks, slices=slices, slice_word=len(word))
        chosen = selections.decode(message, held)
        if isinstance(chosen, Slices):
            start, end = chosen.span(held)
            assert (start >= 0).all() and (end <= held.own_bytes[chosen.row]).all()
            assert (chosen.nbytes(held) <= BLOCK_BYTES).all()
        else:
            assert np.r_[chosen].min() >= 0 and np.r_[chosen].max() < len(held.blocks)
        encoded = selections.encode(chosen)
        assert selections.encode(selections.decode(encoded, held)) == encoded

    made = map(selections.encode, (slice(0, 3), ints([0, 2, 3]), SLICES))
    seeds = [(m.block_ranges, m.slices, b"w" * m.slice_word) for m in made]
    return Target(
        check, [*seeds, (b"", np.column_stack(SLICES).tobytes(), b"w" * 8)], (ValueError,)
    )


def _patches():
    """By the width of their words."""
    for word in (1, 2, 4, 8):
        old = np.arange(1024, dtype=f"<u{word}")
        new = old.copy()
        new[[0, 3, 700, 1023]] += np.array([1, 2, 100, 127], dtype=old.dtype) << (8 * word - 8)
        yield word, diff_runs(runs_of(old), runs_of(new), ints([word]))[0]


def _apply(patch):
    """In every width, beside a sound patch, and between bytes that must stay as they are."""
    sound = []
    for code, (word, neighbour) in zip((2, 0, 1, 3), _SOUND, strict=True):
        memory, size = np.zeros(3 * _GUARD + 2048 * word, dtype=np.uint8), 1024 * word
        ours, theirs = memory[_GUARD:][:size], memory[2 * _GUARD + size :][:size]
        runs, words = runs_of(ours, theirs), ints([word, word])
        applied = apply_patches([patch, neighbour], runs, words)
        assert applied[1] and np.count_nonzero(theirs) == 4
        assert np.count_nonzero(memory) == 4 + applied[0] * np.count_nonzero(ours)
        held = Manifest.of_whole(["w"], [CODES[code]], [[32, 32]])
        whole = Slices.whole(held, ints([0]))
        (cut,) = cut_from_blocks(held, lambda _: [patch], whole)
        assert cut is None or applied[0]
        apply_patches([patch if cut is None else cut, neighbour], runs, words, undo=True)
        assert not memory.any()
        sound.append(applied[0])
    if not any(sound):
        raise _LeftOut


class _LeftOut(Exception):
    """Its block is then read whole."""


_SOUND = list(_patches())


@target
def patch():
    return Target(_apply, each(*(patch for _, patch in _SOUND)), (_LeftOut,))


@target
def patch_planes():
    """Behind zstd."""

    def check(*planes):
        _apply(b"".join(framed(plane and zstandard.compress(plane, 1)) for plane in planes))

    def planes_of(patch):
        while patch:
            end = 4 + int.from_bytes(patch[:4], "little")
            yield patch[4:end] and zstandard.decompress(patch[4:end])
            patch = patch[end:]

    return Target(check, [list(planes_of(p)) for _, p in _SOUND], (_LeftOut,), is_sequence=True)


@target
def shard_table():
    def check(text):
        agent, table = tables.parse_shard_table(text)
        table.tied().manifest.validate()
        assert len(table.address) == len(table.device) == len(table.digests) == len(table.manifest)
        if len(table.manifest.row_of) == len(table.manifest):
            _, again = tables.parse_shard_table(tables.write_shard_table(agent, table))
            assert again.manifest.nbytes == table.manifest.nbytes

    def seed(held):
        table = tables.Table(held, 4096 * ints([1, 2, 3, 4]), ints([0] * 4), ["d", "", "", "e"])
        return tables.write_shard_table(tables.Agent("trainer", "", b"metadata"), table)

    return Target(check, each(seed(WHOLE), seed(SHARDED)))


@target
def descriptors():
    def check(data):
        given = p2p_pb2.TensorSourceMetadata.FromString(data).tensors
        held = tables.table_of_descriptors(given).manifest
        assert held.own_bytes.tolist() == [tensor.size for tensor in given]

    listed = [
        p2p_pb2.TensorDescriptor(name=name, addr=4096, size=64, device_id=1, dtype=dtype)
        for name, dtype in (("a", "torch.bfloat16"), ("b", "torch.uint8"))
    ]
    seed = p2p_pb2.TensorSourceMetadata(tensors=listed).SerializeToString()
    return Target(check, each(seed), (InvalidInput, DecodeError))
