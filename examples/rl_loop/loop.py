"""The course of a run, whichever launcher started its processes."""

from collections.abc import Callable
from typing import Protocol

from task import Samples, reward

STEPS, CRASH_STEP, JOIN_STEP = 24, 8, 12

# The trainer waits this many seconds for a dead worker. The default of 20 suits longer steps.
LEASE = 4


class WorkerDied(Exception):
    pass


class Trainers(Protocol):
    """Calls the `Trainer` on every rank."""

    def publish(self, version: str) -> float: ...
    def learn(self, samples: list[Samples]) -> float: ...


class Worker(Protocol):
    """Calls the `Rollout` on every rank of one worker. Only `samples` waits."""

    def generate(self, version: str) -> None: ...
    def samples(self) -> Samples: ...
    def crash(self) -> None: ...


def run(trainers: Trainers, start_worker: Callable[[int], Worker]) -> None:
    workers = {number: start_worker(number) for number in (1, 2)}
    for step in range(STEPS):
        if step == CRASH_STEP:
            workers[2].crash()
        if step == JOIN_STEP:
            workers[3] = start_worker(3)
            print("worker 3 joins", flush=True)

        version = f"step-{step}"
        for worker in workers.values():
            worker.generate(version)
        seconds = trainers.publish(version)
        samples = collect(workers)
        gap = trainers.learn(list(samples.values()))

        mean = sum(reward(each.tokens).mean() for each in samples.values()) / len(samples)
        fetched = max(each.fetched for each in samples.values())
        print(
            f"step {step:2}  reward {mean:.3f}  sync {seconds * 1000:4.0f} ms  "
            f"fetched {fetched:4.0%}  log-prob gap {gap:.0e}  samples from workers {list(samples)}",
            flush=True,
        )


def collect(workers: dict[int, Worker]) -> dict[int, Samples]:
    """The samples of the workers that are alive. The others are dropped."""
    samples = {}
    for number, worker in list(workers.items()):
        try:
            samples[number] = worker.samples()
        except WorkerDied as cause:
            print(f"worker {number} died: {cause}", flush=True)
            del workers[number]
    if not samples:
        raise RuntimeError("Every worker has died: their errors are above")
    return samples
