import os
import signal
import time

import pytest

from weightwire.memory.lanes import run_lanes


def test_the_first_failure_is_raised_once_every_lane_has_stopped():
    started, finished = [], []

    def work(item):
        started.append(item)
        if item == 2:
            raise ValueError("first")
        time.sleep(0.2)
        finished.append(item)
        raise KeyError("later")

    with pytest.raises(ValueError, match="first"):
        run_lanes(range(100), work, 3)
    assert (sorted(started), sorted(finished)) == ([0, 1, 2], [0, 1])


@pytest.mark.parametrize("raised", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_a_second_signal_does_not_leave_a_lane_running(request, raised):
    def handler(*_):
        raise raised

    finished, usual = [], signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def work(item):
        if item == 0:
            for _ in range(3):
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            finished.append(item)

    with pytest.raises(raised):
        run_lanes(range(2), work, 2)
    assert finished == [0]
