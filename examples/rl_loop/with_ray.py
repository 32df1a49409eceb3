"""Every rank is a Ray actor. The driver runs the coordinator and the loop."""

import local_ray  # isort: split

import ray
import torch.distributed as dist
from ray.exceptions import RayError

import loop
import weightwire as ww
from rollout import Rollout
from task import TRAINER_RANKS, WORKER_RANKS, Samples
from trainer import Trainer


@ray.remote(num_cpus=0)
class TrainerActor(Trainer):
    def __init__(self, server: str, rendezvous: str, rank: int) -> None:
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=TRAINER_RANKS)
        super().__init__(server)


RolloutActor = ray.remote(num_cpus=0)(Rollout)


class Trainers:
    def __init__(self, server: str, folder: str) -> None:
        rendezvous = f"file://{folder}/trainer"
        self.ranks = [
            TrainerActor.remote(server, rendezvous, rank) for rank in range(TRAINER_RANKS)
        ]

    def publish(self, version: str) -> float:
        return ray.get([rank.publish.remote(version) for rank in self.ranks])[0]

    def learn(self, samples: list[Samples]) -> float:
        return ray.get([rank.learn.remote(samples) for rank in self.ranks])[0]


class Worker:
    def __init__(self, server: str, folder: str, number: int) -> None:
        rendezvous = f"file://{folder}/worker-{number}"
        self.ranks = [
            RolloutActor.remote(server, rendezvous, rank, number) for rank in range(WORKER_RANKS)
        ]

    def generate(self, version: str) -> None:
        self.answers = [rank.generate.remote(version) for rank in self.ranks]

    def samples(self) -> Samples:
        try:
            return ray.get(self.answers)[0]
        except RayError as error:
            for rank in self.ranks:
                ray.kill(rank)
            raise loop.WorkerDied(str(error).splitlines()[0]) from error

    def crash(self) -> None:
        for rank in self.ranks:
            rank.crash.remote()


if __name__ == "__main__":
    with local_ray.cluster() as folder, ww.serve(lease=loop.LEASE) as coordinator:
        server = coordinator.address
        loop.run(Trainers(server, folder), lambda number: Worker(server, folder, number))
