"""What is measured. Each part yields a trial's name and one round's record, and takes turns."""

import os
import secrets
import time
from contextlib import ExitStack, contextmanager
from itertools import count

from benchmarks.swarm.lab import Failed, Host, build_lab
from benchmarks.swarm.rounds import watching

OURS, THEIRS = "weightwire", "baseline"
MBIT = 1000
SHARES = (0.01, 0.03, 0.10)
USUAL_SHARE = SHARES[0]

_HOME = Host("home", "10.77.0.254", None)
_NEAR, _FAR = Host("trainer", "10.77.0.1", MBIT), Host("reader", "10.77.0.2", MBIT)
_IN_PLACE, _COPY, _DELTA = {}, {"copy": True}, {"delta": True}
_NOTICE_SECONDS = 0.05
# Until every buffer that snapshots take turns in has been touched.
_SNAPSHOT_WARM_UPS = 4


class _Pair:
    """A trainer and a reader in processes of their own, which live through all rounds."""

    def __init__(self, lab, trainer, reader, is_resharded):
        self._lab, self._trainer, self._reader = lab, trainer, reader
        self._is_resharded, self._steps = is_resharded, count()

    def sync(self, share, with_xor=False):
        """One step, timed from the call of `publish` until the waiting reader's `pull` returns."""
        trainer, reader, step = self._trainer, self._reader, next(self._steps)
        record = {"xor_bytes": trainer.call("step", share, step, with_xor)}
        with watching(self._lab, record):
            reader.begin("pull_next")
            began = trainer.call("publish_at", time.monotonic() + _NOTICE_SECONDS, f"step-{step}")
            ended, report = reader.result()
        trainer.begin("sha256", self._is_resharded)
        if reader.call("sha256") != trainer.result():
            raise Failed(f"The reader ended step {step} with WRONG BYTES")
        link_bytes = record["hosts"][reader.host.name]["received"]
        return {"seconds": ended - began, "link_bytes": link_bytes, **record, **report}


@contextmanager
def _pairs(nursery, size, ways, share, hosts, transport, is_resharded=False):
    """A pair in its steady state for each way to publish."""
    with build_lab([_HOME, _NEAR, _FAR]) as lab, ExitStack() as stack:
        token, pairs = secrets.token_hex(16), []
        coordinator = stack.enter_context(nursery.fork("Coordinator", _HOME))
        server = coordinator.call("serve", _HOME.address, token)
        for number, how in enumerate(ways):
            trainer = stack.enter_context(nursery.fork("Trainer", hosts[0]))
            reader = stack.enter_context(nursery.fork("Reader", hosts[1]))
            for end, argument in ((trainer, how), (reader, is_resharded)):
                settings = {"token": token, "host": end.host.address, "transport": transport}
                end.call("allocate", size, argument)
                end.call("connect", server, f"model-{number}", settings)
            pairs.append(pair := _Pair(lab, trainer, reader, is_resharded))
            for _ in range(_SNAPSHOT_WARM_UPS if how else 1):
                pair.sync(share)
        yield pairs


def _race(nursery, size, rounds, baseline, share, *where):
    with _pairs(nursery, size, (_DELTA, baseline), share, *where) as (ours, theirs):
        for _ in range(rounds):
            yield OURS, ours.sync(share)
            yield THEIRS, theirs.sync(share)


def wire(nursery, size, rounds):
    """Sizes hardly vary, so each share has one round."""
    with _pairs(nursery, size, [_DELTA], USUAL_SHARE, (_NEAR, _FAR), "tcp") as (pair,):
        for share in SHARES:
            yield f"{share:.0%}", pair.sync(share, with_xor=True)


def codec(nursery, size, rounds):
    with build_lab([_HOME]), nursery.fork("Codec", _HOME) as end:
        nbytes = end.call("allocate", size, USUAL_SHARE)
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            for who in (OURS, THEIRS) * rounds:
                *times, is_right = end.call("round_trip", who == OURS, threads)
                if not is_right:
                    raise Failed(f"The {who} codec ended with WRONG BYTES")
                for verb, seconds in zip(("Encode", "Decode and apply"), times, strict=True):
                    yield f"{verb}, {threads}, {who}", {"seconds": seconds, "nbytes": nbytes}


def link(nursery, size, rounds):
    """The whole pull takes no snapshot, as that is the quickest way without deltas."""
    return _race(nursery, size, rounds, _IN_PLACE, USUAL_SHARE, (_NEAR, _FAR), "tcp")


def resharded(nursery, size, rounds):
    return _race(nursery, size, rounds, _IN_PLACE, USUAL_SHARE, (_NEAR, _FAR), "tcp", True)


def everything(nursery, size, rounds):
    """Over loopback, where no slow link hides the cost of looking for a delta."""
    return _race(nursery, size, rounds, _COPY, 1, (_HOME, _HOME), "tcp")


def same_host(nursery, size, rounds):
    return _race(nursery, size, rounds, _COPY, USUAL_SHARE, (_HOME, _HOME), "auto")
