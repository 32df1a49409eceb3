"""The checkpoint engine. Importing this module registers it.

For each update verl calls `prepare` everywhere, `build_topology` in its driver,
`init_process_group` everywhere, then `send_weights` and `receive_weights` at the same time, and
`finalize` once all of those have returned. After a failure it calls no `finalize`.
"""

import asyncio
import inspect
import secrets
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import weightwire as ww
from weightwire.errors import InvalidInput
from weightwire.integrations.verl.hook import VERL
from weightwire.integrations.verl.mirror import Mirror, copies_of
from weightwire.integrations.verl.shares import Named, outline_names, require_one_outline, share_of
from weightwire.memory.accelerator import available_kind

_HOOKS = {
    "prepare": [],
    "build_topology": ["actor_wg_world_size", "rollout_world_size", "metadata"],
    "init_process_group": ["kwargs"],
    "send_weights": ["weights", "global_steps"],
    "receive_weights": ["global_steps"],
    "finalize": [],
}
_BYTES_PER_HOP = 16 << 20


class _Update(NamedTuple):
    client: "ww.Client"
    id: str
    rank: int | None  # None for a rollout worker.
    holders: int

    def version(self, global_steps: int | None) -> str:
        """Steps repeat, within a job and between jobs, so it is `id` that makes the name unique."""
        return self.id if global_steps is None else f"step-{global_steps}-{self.id}"


class WeightwireCheckpointEngine(CheckpointEngine):  # type: ignore[misc, unused-ignore]
    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Not in `__init__`, which a new abstract method would keep from running.
        _require_tested_hooks(cls)
        return object.__new__(cls)

    def __init__(self, bucket_size: int, is_master: bool = False, **engine_kwargs: Any) -> None:
        """`bucket_size` goes unused: verl's own adapter makes the buckets for the rollout."""
        # Here, so that a job with another backend loads nothing more of weightwire.
        from weightwire.integrations.verl.options import Options

        self._options = Options.checked(engine_kwargs)
        self._is_master = is_master
        self._coordinator: ww.Coordinator | None = None
        self._own_access: dict[str, str] = {}
        self._connected: tuple[Mapping[str, str], ww.Client] | None = None
        self._update: _Update | None = None
        self._holding: ww.Holding | None = None
        self._mirror = Mirror()

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # In case the last update failed.
        if not self._is_master:
            return {}
        if not self._own_access:
            self._own_access = self._choose_coordinator()
        return {"access": self._own_access, "spread": self._options.spread}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if not (master := metadata[0]):
            raise InvalidInput("Trainer rank 0 must make its checkpoint engine with is_master=True")
        common = {
            "access": master["access"],
            "update_id": uuid.uuid4().hex,
            "holders": actor_wg_world_size if master["spread"] else 1,
        }
        trainers = {key: [value] * actor_wg_world_size for key, value in common.items()}
        workers = {key: [value] * rollout_world_size for key, value in common.items()}
        return trainers | {"rank": list(range(actor_wg_world_size))}, workers

    def init_process_group(  # type: ignore[override, unused-ignore]
        self, *, access: Mapping[str, str], update_id: str, holders: int, rank: int | None = None
    ) -> None:
        # One client for all updates keeps the snapshot's buffer and the connections.
        if self._connected is not None and self._connected[0] != access:
            (_, stale), self._connected = self._connected, None
            stale.close()
        if self._connected is None:
            self._connected = access, ww.connect(**{**self._options.settings, **access})
        self._update = _Update(self._connected[1], update_id, rank, holders)

    async def send_weights(self, weights: Iterable[Named], global_steps: int | None = None) -> None:
        """Takes a snapshot and returns. It waits for no worker, so a dead one stalls nobody here.

        It blocks the event loop, because the generator's collectives need this thread's device.
        """
        weights = iter(weights)
        try:
            update = self._take_update()
            if update.rank is not None and update.rank < update.holders:
                self._holding = update.client.publish(
                    self._options.model,
                    update.version(global_steps),
                    share_of(weights, update.rank, update.holders),
                    rank=update.rank,
                    world_size=update.holders,
                    run=update.id,
                    dtype=self._options.dtype,
                    delta=self._options.delta,
                )
        finally:
            deque(weights, maxlen=0)  # The other ranks would hang in its collectives.

    async def receive_weights(  # type: ignore[override, unused-ignore]
        self, global_steps: int | None = None
    ) -> AsyncIterator[Named]:
        update = self._take_update()
        name = self._options.model, update.version(global_steps)
        outlines = outline_names(update.holders)
        require_one_outline(await asyncio.to_thread(dict, update.client.stream(*name, outlines)))

        # The GPU is picked on this thread, whose current device verl has set.
        device, skipped = self._options.device or available_kind(), set(outlines)
        if self._options.delta:
            holding = await asyncio.to_thread(self._mirror.pull, update.client, *name)
            for named in copies_of(holding, device):
                if named[0] not in skipped:
                    yield named
            return
        stream = update.client.stream(*name, device=device)
        while ready := await asyncio.to_thread(_next_few, stream):
            while ready:
                if (named := ready.popleft())[0] not in skipped:
                    yield named

    def finalize(self) -> None:
        holding, self._holding, self._update = self._holding, None, None
        if holding is not None:
            # Every worker has finished, or is left over from an update that failed.
            holding.release(timeout=0)

    def _take_update(self) -> _Update:
        """Once only, or a second call could get the weights of the first."""
        update, self._update = self._update, None
        if update is None:
            raise InvalidInput(
                "This engine is not set up for an update: call prepare, build_topology and "
                "init_process_group before each one, as verl's CheckpointEngineManager does"
            )
        return update

    def _choose_coordinator(self) -> dict[str, str]:
        """The settings with which every process reaches it. Ray carries them."""
        if self._options.server is not None:
            return {"server": self._options.server}  # Its token is each process's own setting.
        from weightwire.coordinator.server import serve_privately

        token = secrets.token_urlsafe(32)
        self._coordinator = serve_privately(self._options.listen(), token=token)
        return {"server": self._coordinator.address, "token": token}


def _next_few(stream: Iterator[Named]) -> deque[Named]:
    """Several at a time, as a hop between threads costs more than a small tensor does."""
    ready: deque[Named] = deque()
    nbytes = 0
    while nbytes < _BYTES_PER_HOP and (named := next(stream, None)) is not None:
        ready.append(named)
        nbytes += named[1].nbytes
    return ready


def _require_tested_hooks(cls: type) -> None:
    if added := sorted(getattr(cls, "__abstractmethods__", ())):
        raise InvalidInput(VERL.moved(f"an engine also needs {', '.join(added)}"))
    for hook, tested in _HOOKS.items():
        if (method := getattr(CheckpointEngine, hook, None)) is None:
            raise InvalidInput(VERL.moved(f"there is no CheckpointEngine.{hook}()"))
        found = [name for name in inspect.signature(method).parameters if name != "self"]
        if found != tested:
            raise InvalidInput(VERL.moved(f"{hook}() takes ({', '.join(found)})"))


CheckpointEngineRegistry.register("weightwire")(WeightwireCheckpointEngine)
