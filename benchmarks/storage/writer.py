"""Writes a checkpoint to the origin one file at a time, so that its size does not matter."""

import json
import math
import os
from pathlib import Path

from obstore.store import S3Store
from safetensors.torch import save_file

from benchmarks.storage import weights
from benchmarks.storage.origin import BUCKET, Checkpoint

_LEAST_FILES = 4
_FILE_BYTES = 1e9
_PART_BYTES = 64 << 20


def _files(shapes):
    """Each file's name and tensors, and the size of them all."""
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    nbytes, before, files = sum(sizes.values()), 0, {}
    count = max(round(nbytes / _FILE_BYTES), _LEAST_FILES)
    for name, size in sizes.items():
        number = 1 + before * count // nbytes
        files.setdefault(f"model-{number:05}-of-{count:05}.safetensors", []).append(name)
        before += size
    return files, nbytes


class Writer:
    def begin_checkpoint(self, size, folder, keep):
        """Writes the index. With `keep`, the files also stay in `folder`."""
        self._shapes, self._folder, self._keep = weights.shapes(size), Path(folder), keep
        self._files, nbytes = _files(self._shapes)
        checkpoint = Checkpoint(size, nbytes, tuple(self._files), folder)
        self._store = S3Store(
            BUCKET,
            prefix=checkpoint.prefix,
            endpoint=os.environ["AWS_ENDPOINT_URL"],
            unsigned_payload=True,
            client_options={"allow_http": True, "timeout": "170s"},
        )
        weight_map = {name: file for file, names in self._files.items() for name in names}
        index = self._folder / "model.safetensors.index.json"
        index.write_text(json.dumps({"metadata": {"total_size": nbytes}, "weight_map": weight_map}))
        self._upload(index)
        return checkpoint

    def write(self, file):
        tensors = {
            name: weights.whole(number, shape)
            for number, (name, shape) in enumerate(self._shapes.items())
            if name in self._files[file]
        }
        save_file(tensors, self._folder / file, {"format": "pt"})
        self._upload(self._folder / file)

    def _upload(self, path):
        self._store.put(path.name, path, chunk_size=_PART_BYTES, max_concurrency=4)
        if not self._keep:
            path.unlink()
