"""A `ListSources` that matches 10 sources, on a coordinator with no others and on one with 990.

Both are `weightwire serve` on a SQLite file. The rounds take turns, and the others heartbeat from a
process of their own, only during their coordinator's turn.
"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rows import MOST, row, say_rows
from tests.modelexpress.support.servers import Calls, Served
from weightwire.cli.worker import Worker
from weightwire.modelexpress.protocol.p2p_pb2 import SOURCE_STATUS_READY as READY

MATCHING, OTHERS, TARGET = 10, 990, 3
TENSORS = [
    {"name": f"layers.{n}.weight", "size": 1 << 20, "dtype": "torch.bfloat16"} for n in range(300)
]
FILTERS = {
    "by identity": {"identity": {"model_name": "wanted"}},
    "by model name": {"model_name_filter": "wanted"},
}
_TURN_SECONDS = 0.5


def publish(calls, model, worker_id):
    """Returns its heartbeat."""
    request = {"identity": {"model_name": model}, "worker": {"tensors": TENSORS}}
    source = calls.PublishMetadata(**request, worker_id=worker_id).mx_source_id
    beat = {"mx_source_id": source, "worker_id": worker_id, "status": READY, "source_load": 0.5}
    calls.UpdateStatus(**beat)
    return beat


class Others:
    def __init__(self, address):
        self._calls = Calls(address)
        beats = [publish(self._calls, f"model-{n % 99}", f"other-{n}") for n in range(OTHERS)]
        self._beats = itertools.cycle(beats)

    def start(self, interval):
        self._stopped, self._count, self._began = threading.Event(), 0, time.perf_counter()
        self._thread = threading.Thread(target=self._beat, args=(interval / OTHERS,))
        self._thread.start()

    def stop(self):
        """Returns the heartbeats a second that it reached."""
        self._stopped.set()
        self._thread.join()
        return self._count / (time.perf_counter() - self._began)

    def _beat(self, pause):
        while not self._stopped.wait(self._began + self._count * pause - time.perf_counter()):
            if not self._calls.UpdateStatus(**next(self._beats)).success:
                raise SystemExit("A heartbeat was refused")
            self._count += 1


def mean_seconds(calls, filters):
    """The mean, for a median would leave out the calls that met a heartbeat."""
    began = time.perf_counter()
    for count in itertools.count(1):
        if len(calls.ListSources(**filters, status_filter=READY).instances) != MATCHING:
            raise SystemExit("The list was wrong")
        if (seconds := time.perf_counter() - began) > _TURN_SECONDS:
            return seconds / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", default=7, type=int)
    rounds = max(parser.parse_args().rounds, 1)
    with ExitStack() as stack:
        scratch, clients = stack.enter_context(tempfile.TemporaryDirectory()), []
        for name in "alone", "crowded":
            served = Served("--store", f"sqlite://{scratch}/{name}", WEIGHTWIRE_STALE_AFTER="3600")
            clients.append(stack.enter_context(Calls(stack.enter_context(served).address)))
            for number in range(MATCHING):
                publish(clients[-1], "wanted", f"worker-{number}")
        alone, crowded = clients
        env, where = {"PYTHONPATH": str(Path(__file__).parents[1])}, {"address": crowded.address}
        others = stack.enter_context(Worker(f"{__spec__.name}:Others", env=env, arguments=where))
        table = []
        for interval, (how, filters) in itertools.product((30, 1), FILTERS.items()):
            rows = []
            for _ in range(rounds):
                others.call("start", interval)
                busy, rate = mean_seconds(crowded, filters), others.call("stop")
                rows.append((quiet := mean_seconds(alone, filters), busy, busy / quiet, rate))
            quiet, busy, ratio, rate = map(statistics.median, zip(*rows, strict=True))
            measure = (
                f"`ListSources` {how}, among {OTHERS} others that heartbeat every {interval} s "
                f"({rate:.0f} a second): time, against alone"
            )
            times = (f"{1000 * seconds:.2f} ms" for seconds in (busy, quiet))
            table.append(row(measure, *times, ratio, MOST, TARGET))
    say_rows(table)


if __name__ == "__main__":
    main()
