"""The two sides when they have no route to each other, and no coordinator.

Weights go one way through the archive, as deltas, and samples come back through it.
"""

import multiprocessing
import time
from contextlib import suppress

import torch
import torch.distributed as dist

import loop
import weightwire as ww
from rollout import Rollout
from task import MODEL, VOCAB, WORKER_RANKS, Samples
from trainer import Trainer

# A real RL step changes a few percent of a bfloat16 model's values. This float32 model learns from
# scratch, so every step would change them all. To be more like the real one, it trains only some.
TRAINED_SHARE = 0.1
LEARNING_RATE = 2e-2


class ArchiveTrainer(Trainer):
    def __init__(self) -> None:
        super().__init__(server=None)
        if self.client.versions(MODEL):
            raise SystemExit("This archive holds an earlier run: give --archive a new place")
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        self.optimizer.register_step_pre_hook(lambda *_: self._mask_gradients())

    def publish(self, version: str) -> float:
        """Returns the seconds until this rank's shards were in the archive."""
        start = time.perf_counter()
        self.holding = self.client.publish(MODEL, version, self.model, delta=True)
        self.holding.save()
        return time.perf_counter() - start

    def finish(self) -> None:
        """Save the last weights, and print some logits to compare an export of them with."""
        self.publish(version := f"step-{loop.STEPS}")
        with torch.no_grad():
            logits = self.model(torch.arange(VOCAB)[None], use_cache=False).logits[0, -1]
        if dist.get_rank() == 0:
            print(f"logits of {version}:", *(f"{each:.5f}" for each in logits), flush=True)

    def _mask_gradients(self) -> None:
        generator = torch.Generator().manual_seed(dist.get_rank())  # The same ones at every step.
        for parameter in self.model.parameters():
            gradient = parameter.grad.to_local()
            gradient *= torch.rand(gradient.shape, generator=generator) < TRAINED_SHARE


def work(rendezvous: str, rank: int, number: int) -> None:
    """One rank of a worker. It hears of each version from the archive, and answers there."""
    rollout, newest = Rollout(None, rendezvous, rank, seed=number), [None]
    while True:
        if rank == 0:
            newest[0] = rollout.client.wait(MODEL, after=newest[0])
        dist.broadcast_object_list(newest, src=0)
        samples = rollout.generate(newest[0])
        if rank == 0:
            with rollout.client.publish(f"samples-{number}", newest[0], vars(samples)) as holding:
                holding.save()


class Worker:
    """Starts and watches a worker's processes, as a job scheduler would. It has no pipe to them."""

    def __init__(self, client: ww.Client, folder: str, number: int) -> None:
        self.client, self.number = client, number
        context, rendezvous = multiprocessing.get_context("spawn"), f"file://{folder}/{number}"
        self.processes = [
            context.Process(target=work, args=(rendezvous, rank, number))
            for rank in range(WORKER_RANKS)
        ]
        for process in self.processes:
            process.start()

    def generate(self, version: str) -> None:
        self.version = version

    def samples(self) -> Samples:
        name = f"samples-{self.number}", self.version
        while all(process.is_alive() for process in self.processes):
            with (
                suppress(ww.NotFound, ww.Unavailable),  # Not there yet.
                self.client.pull(*name, serve=False, timeout=5) as holding,
            ):
                return Samples(**holding.tensors)
        self.close()
        raise loop.WorkerDied(f"its ranks ended with {[each.exitcode for each in self.processes]}")

    def crash(self) -> None:
        self.close()

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
