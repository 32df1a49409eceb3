"""What torch.distributed says of this process. Nothing here is a collective, so nothing hangs."""

import os
import uuid
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from weightwire.errors import Unavailable

_runs: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def place_in_job() -> tuple[int, int]:
    """The rank and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_run_of_job(run: str) -> bool:
    return run in _runs.values()


def run_of_job() -> str:
    """A nonce that the first rank to ask leaves in the job's store, for the others to find."""
    if (run := _runs.get(world := dist.group.WORLD)) is None:
        # torchrun keeps its store when it restarts the workers, but each node counts for itself.
        one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
        key = f"weightwire/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT') if one_node else ''}"
        try:
            store = dist.distributed_c10d._get_default_store()
            run = _runs[world] = bytes(store.compare_set(key, "", uuid.uuid4().hex)).decode()
        except RuntimeError as error:
            raise Unavailable(
                f"torch.distributed's store does not answer ({error}): pass the same `run` on "
                "every rank"
            ) from None
    return run
