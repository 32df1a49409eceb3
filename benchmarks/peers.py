"""`weightwire bench`, with the stock ModelExpress client taking its turn in every round.

ModelExpress runs unmodified under its own Python. Only its transfer is timed: it has no server
here, so it is spared the discovery that weightwire's times include.
"""

import argparse
import signal
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.rows import MARKDOWN
from weightwire.cli.bench.run import run_bench
from weightwire.cli.worker import Worker

HERE = Path(__file__).parent
PYTHON = str(HERE.parent / ".venv-modelexpress/bin/python")
ENVIRONMENT = {
    "PYTHONPATH": f"{HERE}:{HERE.parent / 'src'}",
    "MX_WORKER_HOST": "127.0.0.1",  # Or it would look for a route to a public address.
    "UCX_NET_DEVICES": "lo",
    "UCX_LOG_LEVEL": "error",  # Or writing debug lines would slow it.
    "NIXL_LOG_LEVEL": "ERROR",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}
PATHS = {"ModelExpress": {}, "ModelExpress over TCP": {"NIXL_UCX_TLS": "tcp"}}


@contextmanager
def awake(*workers):
    """An idle ModelExpress process spins a whole core, so it sleeps through the others' turns."""
    for worker in workers:
        worker.process.send_signal(signal.SIGCONT)
    yield
    for worker in workers:
        worker.process.send_signal(signal.SIGSTOP)


def transfer(source, reader):
    with awake(source, reader):
        source.call("advance")
        seconds = reader.call("receive")
        if reader.call("checksum") != source.call("checksum"):
            raise SystemExit("ModelExpress delivered wrong bytes")
    return seconds


@contextmanager
def peers(python, shape, nbytes, wanted):
    with ExitStack() as stack:
        cases = {}
        for name, variables in PATHS.items():
            if not wanted(name):
                continue
            start = partial(
                Worker, "modelexpress_end:End", python=python, env=ENVIRONMENT | variables
            )
            source, reader = stack.enter_context(start()), stack.enter_context(start())
            for worker in (source, reader):
                stack.callback(worker.process.kill)
            with awake(source, reader):
                source.begin("register", "source", shape, nbytes)
                reader.call("register", "reader", shape, nbytes)
                reader.call("meet", *source.result())
            cases[name] = partial(transfer, source, reader)
        yield cases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modelexpress", default=PYTHON, help="a Python that has it, and NIXL")
    parser.add_argument("--shape", action="append")
    parser.add_argument("--size", default="2.06GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", metavar="REGEX", help="only such cases, and their baselines")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    more = partial(peers, options.modelexpress)
    chosen = options.shape, options.size, options.rounds, options.json
    run_bench(*chosen, more, only=options.only, style=MARKDOWN)
