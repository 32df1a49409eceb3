"""Checkpoints written by the safetensors library, so that it is the reference for what is read."""

import hashlib
import json
import random

from safetensors.torch import save_file

from tests.support.layouts import raw


def write_checkpoint(folder, tensors, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {
        name: f"model-{n % files + 1:05}-of-{files:05}.safetensors"
        for n, name in enumerate(tensors)
    }
    for n in range(files):
        file = f"model-{n + 1:05}-of-{files:05}.safetensors"
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_files(folder):
    """All that has a real name there."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(n): (folder / n).read_bytes() for n in names if ".weightwire" not in n.parts}


def some_bytes(count, seed=0):
    return random.Random(seed).randbytes(count)


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def sha256_of(tensors):
    return {name: hashlib.sha256(raw(tensor)).hexdigest() for name, tensor in tensors.items()}
