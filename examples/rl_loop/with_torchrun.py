"""torchrun starts the trainer. Its rank 0 also runs the coordinator, the loop and the workers."""

import argparse
import multiprocessing
import os
import pickle
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist

import loop
import through_archive
import weightwire as ww
from rollout import Rollout
from task import WORKER_RANKS, Samples
from trainer import Trainer


class Trainers:
    """Every rank must make the same calls, so rank 0 announces each, and the others `follow`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def publish(self, version: str) -> float:
        return self.trainer.publish(from_rank_0(version))

    def learn(self, samples: list[Samples]) -> float:
        return self.trainer.learn(from_rank_0(samples))


class Worker:
    """A child process for each rank. They are not torchrun's, which ends all if one dies."""

    def __init__(self, server: str, folder: str, number: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(WORKER_RANKS):
            ours, theirs = context.Pipe()
            arguments = (theirs, server, f"file://{folder}/worker-{number}", rank, number)
            process = context.Process(target=answer_calls, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def generate(self, version: str) -> None:
        self._call("generate", version)

    def samples(self) -> Samples:
        try:
            answers = [pipe.recv_bytes() for pipe in self.pipes]
        except (EOFError, ConnectionError):
            self.close()
            codes = [process.exitcode for process in self.processes]
            raise loop.WorkerDied(f"its ranks ended with {codes}") from None
        return pickle.loads(answers[0])

    def crash(self) -> None:
        self._call("crash")

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def _call(self, method: str, *arguments: str) -> None:
        for pipe in self.pipes:
            with suppress(ConnectionError):  # `samples` reports the death.
                pipe.send((method, arguments))


def answer_calls(pipe: Connection, server: str, rendezvous: str, rank: int, seed: int) -> None:
    rollout = Rollout(server, rendezvous, rank, seed)
    with suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            answer = getattr(rollout, method)(*arguments)
            # `send` would pass tensors as shared memory, which only a live sender can hand over.
            pipe.send_bytes(pickle.dumps(answer))


def from_rank_0(value: Any = None) -> Any:
    shared = [value]
    dist.broadcast_object_list(shared, src=0)
    return shared[0]


def lead() -> None:
    with ExitStack() as stack:
        server = from_rank_0(stack.enter_context(ww.serve(lease=loop.LEASE)).address)
        folder = stack.enter_context(TemporaryDirectory())

        def start_worker(number: int) -> Worker:
            return stack.enter_context(closing(Worker(server, folder, number)))

        loop.run(Trainers(Trainer(server)), start_worker)


def lead_through_archive(trainer: through_archive.ArchiveTrainer) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())

        def start_worker(number: int) -> through_archive.Worker:
            worker = through_archive.Worker(trainer.client, folder, number)
            return stack.enter_context(closing(worker))

        loop.run(Trainers(trainer), start_worker)


def follow(trainer: Trainer) -> None:
    for _ in range(loop.STEPS):
        trainer.publish(from_rank_0())
        trainer.learn(from_rank_0())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", metavar="URI", help="use this in place of a coordinator")
    archive = parser.parse_args().archive
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    if archive:
        os.environ["WEIGHTWIRE_ARCHIVE"] = archive  # The workers inherit it.
        trainer = through_archive.ArchiveTrainer()
        if dist.get_rank() == 0:
            lead_through_archive(trainer)
        else:
            follow(trainer)
        trainer.finish()
    elif dist.get_rank() == 0:
        lead()
    else:
        follow(Trainer(from_rank_0()))
    dist.destroy_process_group()
