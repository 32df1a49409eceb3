"""An archive's records and indexes, behind their checksums and zstd."""

import json
import struct
from contextlib import suppress

import numpy as np
import xxhash
import zstandard

import weightwire as ww
from tests.reliability.fuzz.base import Target, fresh_folder, target
from tests.reliability.fuzz.targets.layouts import CODES, runs_of
from tests.support.canned import dumped
from weightwire.cli import archive as commands
from weightwire.layout.columns import ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import XXH3, digest_runs
from weightwire.memory.patches import diff_runs
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.storage.archive import keys, records, upkeep
from weightwire.storage.archive.index import WHOLE, Delta, Index
from weightwire.storage.archive.records import Commit, Part, checksum_of
from weightwire.storage.archive.versions import Archive
from weightwire.storage.archive.writing import fingerprint_of
from weightwire.storage.reading.safetensors import read_header
from weightwire.storage.retrier import Retrier
from weightwire.transfer.verbs.export import export

_HELD = Manifest.of_whole(["a", "b"], CODES[:2], [[16, 16], [8]])
_NAME = Name(model="m", version="1")
_DATA = keys.of_data("m")


class _Saved:
    """A whole version, and a delta of it that has one patch and one plain block."""

    def __init__(self):
        old = [np.arange(256, dtype="<u2"), np.arange(8, dtype="<u4")]
        self.new = new = [old[0].copy(), old[1] + 1]
        new[0][7] += 3
        before, after = (digest_runs(XXH3, runs_of(*arrays)) for arrays in (old, new))
        base = Index(_HELD, XXH3, before, "0/whole", ints([0, 512]), None).encode()
        (patch,) = diff_runs(runs_of(old[0]), runs_of(new[0]), ints([2]))
        sums = np.array([xxhash.xxh3_64_intdigest(p) for p in (patch, b"")], dtype=np.uint64)
        names = "1/delta", "0/index", checksum_of(base), "old"
        delta = Delta(*names, ints([len(patch), WHOLE]), sums, before)
        self.index = Index(_HELD, XXH3, after, "", ints([0, 0]), delta).encode()
        self.delta = patch + new[1].tobytes()
        files = {"0/whole": b"".join(old), "0/index": base, "1/delta": self.delta}
        files = {f"{_DATA}/{name}": data for name, data in files.items()}
        self.root = fresh_folder("archive", files | {keys.of_commit(_NAME): b""})
        self.fingerprint = fingerprint_of(_HELD, XXH3, after)
        self.node = ww.connect(peers="127.0.0.1:9", timeout=1)._node

    def commit(self, index):
        digest, sizes = _HELD.digest.hex(), (9, False, True, ["0"], 9)
        part = Part("new", digest, self.fingerprint, "1/index", checksum_of(index), *sizes)
        record = "m", "1", "", "new", 10**18, 544, '{"step": 1}', "0", "run", [[digest, "new"]]
        return Commit(*record, False, '{"dtype": "float32"}', [1, 2], "1", [part]).encode()

    def read(self, commit, index, delta):
        (self.root / keys.of_commit(_NAME)).write_bytes(commit)
        (self.root / _DATA / "1/index").write_bytes(index)
        (self.root / _DATA / "1/delta").write_bytes(delta)
        archive, retrier = Archive(str(self.root)), Retrier(0, 1)
        found = archive.find(_NAME, retrier)
        json.dumps(commands._describe(found), allow_nan=False)
        upkeep.prune(archive, keys.of_model("m"), 0, 0, retrier, dry_run=True)
        upkeep.verify(archive, found, retrier)
        (name, *_) = export(self.node, archive, found, to := fresh_folder("export", {}), 10**9)
        data = (to / name).read_bytes()
        start, entries = read_header("", len(data), lambda start, end: data[start:end])
        tensors = {entry.name: data[start + entry.start : start + entry.end] for entry in entries}
        assert tensors == {"a": self.new[0].tobytes(), "b": self.new[1].tobytes()}


@target
def archive_record():
    saved = _Saved()

    def check(text):
        with suppress(ValueError, TypeError, RecursionError):  # Then it goes in as it is.
            text = dumped(body := json.loads(text))
            text = dumped(body | {"xxh3": records._seal(body)})
        saved.read(text, saved.index, saved.delta)

    body = json.loads(saved.commit(saved.index))
    del body["xxh3"]
    return Target(check, [[dumped(body)]])


@target
def archive_index():
    saved = _Saved()

    def check(header, manifest, columns, delta, packed):
        plain = struct.pack("<II", len(header), len(manifest)) + header + manifest + columns
        index = packed or zstandard.compress(plain)
        saved.read(saved.commit(index), index, delta)

    header, rest = zstandard.decompress(saved.index)[8:].split(_HELD.encoded)
    seed = header, _HELD.encoded, rest, saved.delta
    return Target(check, [(*seed, b""), (*seed, saved.index)])
