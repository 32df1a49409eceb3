"""The trainers and readers of `steps`. They all share one monotonic clock."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import FileStore, ProcessGroupGloo
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightwire as ww
from weightwire.cli.bench.common import MODEL_NAME, as_shards, connect, require_step
from weightwire.cli.bench.models import Box, Model, chunk, shapes_of, tensor_parallel_axis
from weightwire.cli.bench.sync import baselines
from weightwire.cli.bench.sync.steps import BASELINES, READERS, TRAINERS, TRANSPORTS


class _Rank:
    _clients: Mapping[str, ww.Client]
    _baselines: Mapping[str, Callable[[], None]]

    def move(self, method: str, step: int, start: float) -> dict[str, Any]:
        time.sleep(max(start - time.monotonic(), 0))
        began, stages = time.monotonic(), {}
        if method in BASELINES:
            self._baselines[method]()
        else:
            stages = dict(self._use_weightwire(method, str(step)).stages)
        return {"began": began, "ended": time.monotonic(), "stages": stages}

    def finish(self) -> None:
        for client in self._clients.values():
            client.close()
        dist.destroy_process_group()

    def _use_weightwire(self, transport: str, version: str) -> ww.Report:
        raise NotImplementedError

    def _join(self, folder: str, rank: int, ranks: int) -> None:
        """Each side is a job of its own. They meet through files, so no rendezvous listens."""
        self._folder, self._checkpoint = Path(folder), Path(folder, "checkpoint")
        store = FileStore(str(self._folder / type(self).__name__), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        self._mesh = init_device_mesh("cpu", (ranks,))

    def _bridge(self, rank: int) -> Any:
        """The baselines' group: the first trainer, then the readers."""
        store = FileStore(str(self._folder / "bridge"), 1 + READERS)
        return ProcessGroupGloo(store, rank, 1 + READERS, default_pg_timeout)


class Trainer(_Rank):
    def build(self, server: str, folder: str, shape: str, nbytes: int, rank: int) -> dict[str, int]:
        self._join(folder, rank, TRAINERS)
        self._clients = dict.fromkeys(TRANSPORTS, connect(server, "auto"))  # Readers choose.
        module = _on_meta(shapes_of(shape, nbytes))
        for layer in module.get_submodule("model.layers").children():
            fully_shard(layer, mesh=self._mesh)
        fully_shard(module, mesh=self._mesh)
        module.to_empty(device="cpu")
        self._state = state = module.state_dict()  # Once, for every method alike.
        local = {name: dtensor.to_local() for name, dtensor in state.items()}
        self._model = Model(shape, nbytes, lambda _, size: chunk(size, 0, rank, TRAINERS), local)
        bridge = None if rank else self._bridge(0)
        self._baselines = {
            "checkpoint": baselines.CheckpointSaver(state, self._checkpoint, bridge).run,
            "broadcast": baselines.Broadcaster(state, self._model, bridge).run,
        }
        return {"nbytes": self._model.nbytes, "tensors": len(local)}

    def advance(self) -> None:
        self._model.advance()

    def remove_checkpoint(self) -> None:
        shutil.rmtree(self._checkpoint, ignore_errors=True)

    def _use_weightwire(self, transport: str, version: str) -> ww.Report:
        with self._clients[transport].publish(MODEL_NAME, version, self._state) as holding:
            holding.wait_for_readers(READERS)
        return holding.report


class Reader(_Rank):
    def build(self, server: str, folder: str, shape: str, nbytes: int, rank: int) -> dict[str, int]:
        def cut(name: str, size: tuple[int, ...]) -> Box:
            axis = tensor_parallel_axis(name, size)
            return chunk(size, 0, 0, 1) if axis is None else chunk(size, axis, rank, READERS)

        self._join(folder, rank, READERS)
        self._clients = {transport: connect(server, transport) for transport in TRANSPORTS}
        # The baselines fill other memory: as in a real loop, the last pull still serves its own.
        self._first, pulled, other = (Model(shape, nbytes, cut) for _ in range(3))
        self._models = dict.fromkeys(TRANSPORTS, pulled) | dict.fromkeys(BASELINES, other)
        self._shards = as_shards(pulled)
        bridge = self._bridge(1 + rank)
        loader = baselines.CheckpointLoader(other, self._mesh, self._checkpoint, bridge)
        listener = baselines.Listener(other, bridge)
        self._baselines = {"checkpoint": loader.run, "broadcast": listener.run}
        return {"nbytes": pulled.nbytes}

    def compare(self, method: str, step: int) -> None:
        require_step(self._models[method], step, self._first)

    def _use_weightwire(self, transport: str, version: str) -> ww.Report:
        return self._clients[transport].pull(MODEL_NAME, version, into=self._shards).report


def _on_meta(sizes: dict[str, tuple[int, ...]]) -> nn.Module:
    """A tree of modules with these parameters, which have no memory yet."""
    root = nn.Module()
    for name, size in sizes.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        weight = torch.empty(size, dtype=torch.bfloat16, device="meta")
        module.register_parameter(leaf, nn.Parameter(weight))
    return root
