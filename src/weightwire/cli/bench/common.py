"""What the processes of every suite share."""

import weightwire as ww
from weightwire.cli.bench.models import Model

MODEL_NAME = "bench"


def connect(server: str, transport: str) -> ww.Client:
    return ww.connect(server, host="127.0.0.1", port=0, transport=transport)


def as_shards(model: Model) -> dict[str, ww.Shard]:
    return {
        name: ww.Shard(model.tensors[name], [axis.start for axis in box], model.sizes[name])
        for name, box in model.boxes.items()
    }


def require_step(model: Model, step: int, first: Model) -> None:
    if not model.is_at_step(step, first):
        raise ww.TransferFailed("The benchmark received wrong bytes: please report this")
