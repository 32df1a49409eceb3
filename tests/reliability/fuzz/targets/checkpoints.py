"""Safetensors headers, and the index of a checkpoint."""

import math

from tests.reliability.fuzz.base import Target, each, fresh_folder, target
from tests.reliability.fuzz.targets.layouts import CODES
from tests.support.canned import dumped, framed
from weightwire.layout.dtypes import CODE_OF, DTYPES
from weightwire.storage.disk.folder import FolderPlace
from weightwire.storage.reading.listing import INDEX, Listing
from weightwire.storage.reading.origin import FilesOrigin, Origin
from weightwire.storage.reading.safetensors import header_for, read_header
from weightwire.storage.retrier import Retrier

_TENSORS = [("a", CODES[0], [4, 2]), ("none", CODES[1], [0, 3]), ("step", CODES[3], [])]
_TENSORS += [("packed", CODE_OF["float4_e2m1fn_x2"], [2, 4])]
_DATA = bytes(32)


def _read(data):
    header = read_header("'file'", len(data), lambda start, end: data[start:end])
    catalog, _ = Listing("'folder'", ["file"], {}).catalog([header.entries])
    assert header.data_start + catalog.nbytes == len(data)
    for entry in header.entries:
        assert entry.end - entry.start == math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        assert 0 <= entry.start <= entry.end <= len(data) - header.data_start


@target
def safetensors():
    def check(opening, header, data):
        _read((opening + header if opening else framed(header, 8)) + data)

    header = header_for(_TENSORS, {"note": "text"})
    return Target(check, [(b"", header[8:], _DATA), (header[:8], header[8:], _DATA)])


@target
def checkpoint_index():
    names = ["model-00001-of-00002.safetensors", "deeper/model-00002-of-00002.safetensors"]
    files = {
        names[0]: header_for(_TENSORS[:2], {}) + _DATA[:16],
        names[1]: header_for(_TENSORS[2:], {}) + _DATA[:16],
    }
    folder = fresh_folder("checkpoint", files)

    def check(index):
        (folder / INDEX).write_bytes(index)
        assert Origin(FolderPlace(folder), Retrier(0, 0)).open().manifest.nbytes <= len(_DATA)
        (other := folder / "other.safetensors.index.json").write_bytes(index)
        assert FilesOrigin(FolderPlace(other), Retrier(0, 0)).files.keys() <= {*names, other.name}

    where = {name: names[row // 2] for row, (name, _, _) in enumerate(_TENSORS)}
    return Target(check, each(dumped({"metadata": {"total_size": 32}, "weight_map": where})))
