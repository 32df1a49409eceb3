"""Numbers that two processes each work out for themselves, and must agree on."""

import numpy as np
import torch
import zstandard

import weightwire as ww
from tests.release.recorded.common import MODEL, TOKEN, as_text, step
from tests.support.steps import cut
from weightwire.coordinator.access.grants import Signer
from weightwire.coordinator.stores.mirrored.formats import LooseWrite, Pulse
from weightwire.fabric.storage_sharing import owners_of
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory.digests import digest_runs
from weightwire.protocol import auth, greeting
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.storage.base import File
from weightwire.storage.reading.origin import _fingerprint
from weightwire.transfer.origins import helper_service


def digests():
    data = (np.arange(512 << 10) * 2_654_435_761 >> 13).astype(np.uint8)
    runs = np.array([(data.ctypes.data, count) for count in (1, 3, 4, 1001, len(data))])
    return {kind: list(map(hex, digest_runs(kind, runs).tolist())) for kind in ("xxh3", "sum64")}


def content_ids():
    """They rest on the size of a block, the manifest's bytes and the dtypes' codes too."""
    large = (torch.arange(300_001, dtype=torch.int32) * 7919).view(torch.float32)
    others = {"scalar": torch.tensor(True), "empty": torch.zeros(0, 3), "large": large}
    strided = {name: tensor.T.contiguous().T for name, tensor in step(1).items()}
    with ww.serve() as server, ww.connect(server.address) as client:
        client.publish(MODEL, "plain", step(1))
        client.publish(MODEL, "strided", strided)
        client.publish(MODEL, "blocks and ties", others | {"tied": large})
        for rank in (0, 1):
            client.publish(
                MODEL, "ranks", cut(step(1), 1, 2, rank), rank=rank, world_size=2, run="r"
            )
        listed = client._node.directory.list(MODEL, 20)
    return {
        each.record.name.version: [
            each.record.content,
            *sorted(h.manifest.hex() for h in each.holders),
        ]
        for each in listed
    }


def keys():
    record = pb.Record(name=pb.Name(model=MODEL, version="1"), content="xxh3:0", stamp=7, nbytes=9)
    Signer(lambda: (TOKEN,), lambda: None).seal(record)
    return {
        "grant": auth.model_key(TOKEN, MODEL, 1_800_000_150.0),
        "drain": auth.drain_key(TOKEN, "The service account 'a:b'"),
        "seal": record.seal.hex(),
    }


def others():
    files = [File("model.safetensors", 1000, '"etag"'), File("é.json", 2, "tag")]
    pulse = Pulse(1.5, 2, 3, True, [4, 5], [LooseWrite("é", b"v", 6), LooseWrite("gone", None, 0)])
    return {
        "version of a prefix": _fingerprint(files),
        "a helper's ids end in": [helper_service.SPARE, helper_service.OWNED],
        "owners of ranges": owners_of(np.arange(12), 5).tolist(),
        "block": BLOCK_BYTES,
        "knock": greeting.KNOCK.hex(),
        "needs TLS": greeting.NEEDS_TLS.hex(),
        "pulse": zstandard.decompress(pulse.encode()).hex(),
    }


KINDS = {"digests": digests, "content ids": content_ids, "keys": keys, "others": others}


def record(path):
    path.write_text(as_text({name: work_out() for name, work_out in KINDS.items()}))
