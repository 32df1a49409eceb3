"""One round of one trial, in a new lab with new processes."""

import os
import signal
import time
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.swarm.baselines import iperf
from benchmarks.swarm.lab import Failed, build_lab

_NOTICE_SECONDS = 0.3


def _lab(trial):
    coordinator, sources, readers = trial.hosts()
    return build_lab([coordinator, *sources, *readers], trial.mbit, trial.delay_ms)


def _patience(trial, nbytes):
    return 60 + 3 * trial.readers * trial.link_seconds(nbytes)


def _ticks():
    """The busy and the total time of the cores that this process may use."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    ticks = [list(map(int, row[1:9])) for row in rows if row[0] in cores]
    total = sum(map(sum, ticks))
    return total - sum(row[3] + row[4] for row in ticks), total


@contextmanager
def watching(lab, record, start=0):
    counters = lab.counters()
    time.sleep(max(start - time.monotonic(), 0))
    busy, total = _ticks()
    yield
    busy_now, total_now = _ticks()
    record["cpu_share"] = (busy_now - busy) / max(total_now - total, 1)
    record["hosts"] = {
        host: {name: value - counters[host][name] for name, value in values.items()}
        for host, values in lab.counters().items()
    }


def run_iperf(trial, nbytes, streams):
    _, (source,), (reader,) = trial.hosts()
    with _lab(trial) as lab:
        record = {"nbytes": nbytes, "tcp": lab.tcp_settings(reader)}
        with watching(lab, record):
            record |= iperf.measure(lab, source, reader, nbytes, streams, _patience(trial, nbytes))
    return record


def run_system(system, trial, size, step, kill_after=None):
    with _lab(trial) as lab, ExitStack() as stack:
        sources, readers = (
            [stack.enter_context(system.nursery.fork(system.end, host)) for host in hosts]
            for hosts in trial.hosts()[1:]
        )
        for end in (*sources, *readers):
            end.begin("allocate", size, step if end in sources else 0)
        (nbytes,) = {end.result() for end in (*sources, *readers)}
        expected = sources[0].call("sha256")
        system.connect(stack, trial, sources, readers, step)

        record = {"nbytes": nbytes}
        movers = readers + sources if system.source_takes_part else readers
        start = time.monotonic() + _NOTICE_SECONDS
        for end in movers:
            end.begin("move_at", start + (0 if end is readers[0] else trial.head_start))
            end.signal(signal.SIGCONT)
        with watching(lab, record, start):
            if kill_after is not None:
                record["killed"] = _kill(readers[0], start, kill_after)
                movers = readers = readers[1:]
            moves = gather(movers, start + _patience(trial, nbytes), system.spins)

        _compare(readers, expected)
        record["readers"] = {end.host.name: _relative(moves[end], start) for end in readers}
        record["addresses"] = {end.host.name: end.host.address for end in (*sources, *readers)}
        return {"seconds": max(moves[end]["ended"] for end in readers) - start, **record}


def _kill(reader, start, after):
    time.sleep(max(start + after - time.monotonic(), 0))
    finished = bool(wait([reader], 0))
    reader.signal(signal.SIGKILL)
    return {"host": reader.host.name, "at": time.monotonic() - start, "had_finished": finished}


def gather(ends, deadline, spins):
    moves = {}
    while waiting := [end for end in ends if end not in moves]:
        if not (ready := wait(waiting, deadline - time.monotonic())):
            raise Failed(f"Gave up waiting for {', '.join(end.host.name for end in waiting)}")
        for end in ready:
            moves[end] = end.result()
            if spins:  # Or it would take a core from those that are still reading.
                end.signal(signal.SIGSTOP)
    return moves


def _compare(readers, expected):
    for end in readers:
        end.signal(signal.SIGCONT)
        if end.call("sha256") != expected:
            raise Failed(f"{end.host.name} ended with WRONG BYTES")
        end.signal(signal.SIGKILL)  # It may spin.


def _relative(move, start):
    began, ended = move["began"] - start, move["ended"] - start
    return {"seconds": ended - began, **move, "began": began, "ended": ended}
