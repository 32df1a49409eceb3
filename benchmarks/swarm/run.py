"""Takes every system through every trial in each round, so that drift treats all alike."""

import math
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from benchmarks.swarm import rounds, systems
from benchmarks.swarm.cases import GLOO, IPERF, MODELEXPRESS, links_named
from benchmarks.swarm.lab import Failed
from benchmarks.swarm.simulator import fan_out
from weightwire.cli.output import note
from weightwire.layout.blocks import Blocks
from weightwire.layout.columns import ints
from weightwire.memory.lanes import usable_cores

_PROCESS_BYTES = 100 << 20
# The copies that a baseline's source must send. This decides what is run, and is never a result.
_LEAST_COPIES = {GLOO: lambda n: math.ceil(math.log2(n + 1)), MODELEXPRESS: lambda n: n}


def _why_not(trial, name, size, limit):
    if (
        name in _LEAST_COPIES
        and _LEAST_COPIES[name](trial.readers) * trial.link_seconds(size) > limit
    ):
        return f"it would take over {limit:g} s"
    memory = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(memory["MemAvailable"].split()[0]) << 10
    if (trial.sources + trial.readers + 1) * (size + _PROCESS_BYTES) > available:
        return "it would not fit in memory"
    return None


def simulate(results, swarms):
    from weightwire.cli.bench.models import shapes_of  # It imports torch.

    shapes = shapes_of("dense", results.data["size"]).values()
    lengths = Blocks(ints([2 * math.prod(shape) for shape in shapes])).length
    with ProcessPoolExecutor(usable_cores()) as pool:
        times = pool.map(partial(_simulated_seconds, lengths), swarms)
        for (readers, mbit, burst), seconds in zip(swarms, times, strict=True):
            links = links_named(mbit, burst)
            note(f"1 to {readers} at {links}, simulated: {seconds:.2f} s")
            results.put_simulated(links, readers, seconds)


def _simulated_seconds(lengths, swarm):
    readers, mbit, burst = swarm
    outcome = fan_out(readers, mbit, lengths, burst_bytes=burst)
    if len(outcome.finished_at) != readers:
        raise SystemExit(f"Of {readers} simulated readers, some never finished")
    return outcome.seconds


def run(turns, results, count, limit, modelexpress_python):
    """A turn is a trial and a system's name. Returns whether none failed."""
    size, done, failed = results.data["size"], defaultdict(list), set()
    with ExitStack() as stack:

        @cache
        def system(name):
            started = systems.start(name, modelexpress_python)
            stack.callback(started.nursery.close)
            return started

        def measure(trial, name, step):
            if name in IPERF:
                return rounds.run_iperf(trial, size, IPERF[name])
            kill_after = None
            if undisturbed := trial.killed_halfway_through:
                if len(done[undisturbed, name]) < step:
                    raise Failed("There is no undisturbed time to halve")
                kill_after = done[undisturbed, name][-1]["seconds"] / 2
            return rounds.run_system(system(name), trial, size, step, kill_after)

        for trial, name in list(turns):
            if why := _why_not(trial, name, size, limit):
                note(f"{trial.name}, {name}: not run, as {why}")
                turns = [turn for turn in turns if turn != (trial, name)]
                if not results.rounds(trial, name):
                    results.put(trial, name, not_run=why)

        for step in range(1, count + 1):
            for trial, name in [turn for turn in turns if turn not in failed]:
                label, began = f"round {step} of {count}, {trial.name}, {name}", time.monotonic()
                try:
                    record = measure(trial, name, step)
                except Failed as error:
                    note(f"{label}: FAILED: {error}")
                    failed.add((trial, name))
                    results.put(trial, name, failed=str(error))
                    continue
                spent = time.monotonic() - began
                note(f"{label}: {record['seconds']:.2f} s ({spent:.0f} s with setting up)")
                done[trial, name].append(record)
                results.put(trial, name, rounds=done[trial, name])
    return not failed
