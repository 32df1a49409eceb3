"""Once a call has returned or raised, no thread of ours touches the caller's memory."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.waiting import eventually
from weightwire.memory.window import Window
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.serving import session

_LINGER_SECONDS = 0.2  # Long enough for a caller that does not wait to get ahead.


@pytest.mark.parametrize("sliced", [False, True])
def test_release_outlasts_the_packing_for_a_reader_that_it_cuts_off(
    connect, model, monkeypatch, sliced
):
    """The caller may then free the storage, as FSDP does, and packing from that would crash."""
    holding = connect().publish(model, "1", {"w": layouts.noise((64, 64)).T})
    offer, events = holding._offer, []
    owner, name = (session, "cut") if sliced else (Window, "gather")
    pack = getattr(owner, name)

    def pack_late(*arguments):
        events.append("packing")
        eventually(lambda: not offer.pulls)
        time.sleep(_LINGER_SECONDS)
        packed = pack(*arguments)
        events.append("packed")
        return packed

    into = {"w": ww.Shard(torch.zeros(64, 32 if sliced else 64), (0, 0), (64, 64))}
    monkeypatch.setattr(owner, name, pack_late)
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(connect().pull, model, "1", into, serve=False)
        eventually(lambda: events)
        holding.release(timeout=0)
        assert events == ["packing", "packed"]
        assert isinstance(pull.exception(), ww.TransferFailed)


def test_no_signal_makes_a_pull_raise_while_a_lane_still_writes(connect, model, monkeypatch):
    """A handler of SIGTERM or SIGALRM raises what it likes, and may do so twice."""
    connect().publish(model, "1", {"w": torch.ones(8)})
    events = []

    def leave(*_):
        events.append("signal")
        sys.exit()

    def write_late(fill, source, parcels):
        for count in (1, 2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            eventually(lambda count=count: len(events) >= count and source._aborted)
        time.sleep(_LINGER_SECONDS)
        events.append("written")
        return 0

    monkeypatch.setattr(Fill, "fetch", write_late)
    before = signal.signal(signal.SIGUSR1, leave)
    try:
        with pytest.raises(SystemExit):
            connect().pull(model, "1")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert events == ["signal", "signal", "written"]
