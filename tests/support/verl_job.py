"""A verl job on Ray, without the training: its real manager, worker groups and rollout workers.

Ours are the trainer, whose place in verl needs GPUs, and the model that stands in for vLLM.
"""

import asyncio
import importlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import ray
import torch
import torch.distributed as dist
import verl
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl.workers.rollout import BaseRollout, RolloutReplica

import weightwire as ww
from tests.support.verl_model import TOKENS, Policy

RANKS = 2
WORKERS = 2


def _config(engine_kwargs):
    return CheckpointEngineConfig(backend="weightwire", engine_kwargs={"weightwire": engine_kwargs})


def _join(rendezvous, rank, world_size):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world_size)


class Trainer(Worker):
    def __init__(self, rendezvous, rank):
        _join(rendezvous, rank, RANKS)
        super().__init__()
        self.model = fully_shard(Policy(), mesh=init_device_mesh("cpu", (RANKS,)))

    def configure(self, engine_kwargs):
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            "weightwire", is_master=self.rank == 0, bucket_size=2 << 30, **engine_kwargs
        )

    def train(self, checkpoint, fault):
        self.fault, self.weights = fault, load_file(checkpoint)
        for name, own in self.model.state_dict().items():
            tensor = self.weights[name]
            if isinstance(own, DTensor):
                tensor = distribute_tensor(
                    tensor, own.device_mesh, src_data_rank=None, placements=own.placements
                )
            own.copy_(tensor)

    def gathered(self):
        self.drained = False
        for index, (name, tensor) in enumerate(self.model.state_dict().items()):
            if self.fault == "is alone":
                tensor = self.weights[name]
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if index == 2 and self.fault == "repeats":
                yield name, whole
            if index != 2 or self.fault != "omits":
                yield name, whole
        self.drained = True
        if self.fault == "dies":
            os._exit(1)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        await self.checkpoint_engine.send_weights(self.gathered(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.checkpoint_engine, method)(*args, **kwargs)

    def has_drained(self):
        return self.drained

    def pid(self):
        return os.getpid()


class Adapter(BaseRollout):
    """Writes what it received, and the logits of a model with those weights, to a file."""

    def __init__(self, path):
        self.path, self.victim, self.outcome = path, None, None

    async def update_weights(self, weights, **kwargs):
        received = []
        try:
            async for named in weights:
                received.append(named)
                if victim := self.victim:
                    self.victim = None
                    os.kill(victim, signal.SIGKILL)
        finally:
            self.outcome = [len(received), repr(sys.exception())]
        tensors = dict(received)
        assert len(tensors) == len(received)
        model = Policy()
        model.load_state_dict(tensors)
        with torch.no_grad():
            save_file({**tensors, "logits": model(TOKENS)}, self.path)
        for tensor in tensors.values():  # They are the rollout's own.
            tensor.zero_()

    async def resume(self, tags): ...

    async def release(self): ...


class Rollout(CheckpointEngineWorker):
    def __init__(self, rendezvous, path):
        _join(rendezvous, 0, 1)
        self.adapter = Adapter(path)

    def configure(self, engine_kwargs):
        config = RolloutConfig(name="hf", checkpoint_engine=_config(engine_kwargs))
        super().__init__(config, None, self.adapter)

    def expect(self, victim):
        """`victim` is killed once the first tensor has come."""
        self.adapter.victim, self.adapter.outcome = victim, None

    def pid(self):
        return os.getpid()

    def pulled_share(self):
        report = self.checkpoint_engine._mirror._holding.report
        return report.wire_bytes / report.nbytes

    async def outcome(self):
        while self.adapter.outcome is None:
            await asyncio.sleep(0.02)
        return self.adapter.outcome


class Replica(RolloutReplica):
    def __init__(self, worker):
        super().__init__(0, RolloutConfig(name="hf", tensor_model_parallel_size=1), None)
        self.workers = [worker]

    async def launch_servers(self): ...


class Job:
    """The driver, as a `weightwire.cli.worker.Worker`."""

    def start(self, folder):
        self.folder = Path(folder)
        ray.init(
            "local",
            num_cpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=os.environ["HOME"],
        )
        trainer, rollout = (ray.remote(num_cpus=0)(kind) for kind in (Trainer, Rollout))
        self.trainer_class = RayClassWithInitArgs(trainer)
        self.trainers = [trainer.remote(f"{folder}/trainers", rank) for rank in range(RANKS)]
        self.workers = [
            rollout.remote(f"{folder}/worker-{n}", f"{folder}/received-{n}") for n in range(WORKERS)
        ]
        self.replicas = [Replica(worker) for worker in self.workers]

    def configure(self, engine_kwargs, ranks=RANKS, workers=WORKERS):
        """New engines, as in a new job."""
        self.trainers = self.trainers[:ranks]
        actors = self.trainers + self.workers[:workers]
        ray.get([actor.configure.remote(engine_kwargs) for actor in actors])
        group = RayWorkerGroup(worker_handles=self.trainers, ray_cls_with_init=self.trainer_class)
        self.manager = CheckpointEngineManager(_config(engine_kwargs), group, [])

    def update(self, checkpoint, step, workers, faults=(None, None), victim=None):
        """Returns the driver's error, if any. The last of `workers` kills `victim` midway."""
        self.manager.remove_replicas(self.replicas)
        self.manager.add_replicas([self.replicas[n] for n in workers])
        ray.get(
            [t.train.remote(checkpoint, f) for t, f in zip(self.trainers, faults, strict=False)]
        )
        actor = {"trainer 0": self.trainers[0], "itself": self.workers[workers[-1]]}.get(victim)
        pid = actor and ray.get(actor.pid.remote())
        for n in workers:
            (self.folder / f"received-{n}").unlink(missing_ok=True)
            ray.get(self.workers[n].expect.remote(pid if n == workers[-1] else None))
        try:
            self.manager.update_weights(step)
        except ray.exceptions.RayError as error:
            return str(error)
        return None

    def outcome(self, worker):
        """How many tensors a worker got in the last update, and its error. Waits for its end."""
        return ray.get(self.workers[worker].outcome.remote())

    def pulled_share(self, worker):
        """Of the model, in a worker's last update with `delta`."""
        return ray.get(self.workers[worker].pulled_share.remote())

    def have_drained(self):
        return ray.get([trainer.has_drained.remote() for trainer in self.trainers])

    def serve(self):
        """A coordinator such as a user would run. The test's own is in another namespace."""
        self.coordinator = ww.serve(token="t")
        return self.coordinator.address

    def holders(self, server, model):
        with ww.connect(server, token="t") as client:
            return {info.version: info.holders for info in client.versions(model)}

    def two_jobs_at_once(self, server):
        """Both publish step 3 before either is read. Returns what each job's worker gets."""

        async def receive(engine):
            return {name: t.tolist() async for name, t in engine.receive_weights(global_steps=3)}

        workers = []
        for job in range(2):
            *trainers, worker = engines = [
                CheckpointEngineRegistry.new(
                    "weightwire", 0, is_master=n == 0, server=server, token="t"
                )
                for n in range(4)
            ]
            sides = type(worker).build_topology(3, 1, [engine.prepare() for engine in engines])
            for side, kwargs in zip((trainers, [worker]), sides, strict=True):
                for n, engine in enumerate(side):
                    engine.init_process_group(**{key: each[n] for key, each in kwargs.items()})
            for trainer in trainers:  # With one tensor, two of the ranks have nothing.
                asyncio.run(trainer.send_weights([("w", torch.tensor([job]))], global_steps=3))
            workers.append(worker)
        received = [asyncio.run(receive(worker)) for worker in workers]
        try:
            asyncio.run(receive(workers[0]))
        except ww.InvalidInput as error:
            return received, str(error)
        return received, None

    def make_engine(self, engine_kwargs):
        CheckpointEngineRegistry.new("weightwire", bucket_size=0, **engine_kwargs)

    def import_edited(self, folder):
        """Import verl's engines afresh from an edited copy, and put the real ones back after.

        Another backend must still work. Returns what is said of ours.
        """
        with (
            mock.patch.dict(sys.modules),
            mock.patch.multiple(
                verl, __path__=[folder, *verl.__path__], __version__="9.9", checkpoint_engine=None
            ),
            mock.patch("weightwire.integrations.verl.hook.log") as log,
        ):
            for name in list(sys.modules):
                if name.startswith(("verl.checkpoint_engine", "weightwire.integrations.verl.eng")):
                    del sys.modules[name]
            engines = importlib.import_module("verl.checkpoint_engine")
            registry = engines.base.CheckpointEngineRegistry
            registry.new("naive", bucket_size=0)
            try:
                registry.new("weightwire", bucket_size=0)
            except ValueError:
                return "".join(call.args[1] for call in log.warning.call_args_list)
            except ww.InvalidInput as error:
                return str(error)
        return None

    def modules(self):
        """In the order in which their imports ended."""
        return list(sys.modules)
