"""Ctrl-C, while an origin is half read. `tests/transfer/test_faults.py` has it for peers."""

import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from tests.reliability.environments.journey import digests_of_files
from tests.support import commands
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes
from tests.support.waiting import eventually

SLOW = 4e6


def has_begun(hub):
    return hub.front.bytes_served() > 1 << 20


@contextmanager
def interrupted(hub):
    """Afterwards the Hub is at full speed, so a read that was left running would show."""

    def press():
        eventually(lambda: has_begun(hub))
        os.kill(os.getpid(), signal.SIGINT)

    hub.front.rate = SLOW
    (finger := threading.Thread(target=press)).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    finger.join()
    hub.front.rate = None


@pytest.fixture
def uri(hub, checkpoint, work, monkeypatch):
    use_in_this_process(hub, work / "hub", monkeypatch)
    return hub.put(checkpoint)


def test_a_load_stops_writing_and_can_be_repeated(connect, hub, uri, arrays):
    client, expected = connect(), {name: torch.from_numpy(a) for name, a in arrays.items()}
    into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with interrupted(hub):
        client.load(uri, into)
    for tensor in into.values():
        tensor.zero_()
    time.sleep(0.5)
    assert not any(tensor.any() for tensor in into.values())
    client.load(uri, into)
    assert_same_bytes(into, expected)


def test_a_fetch_shows_no_file_and_can_be_repeated(connect, hub, uri, checkpoint, work):
    client = connect()
    with interrupted(hub):
        client.fetch(uri, work / "to")
    assert digests_of_files(work / "to") == {}
    assert digests_of_files(client.fetch(uri, work / "to").path) == digests_of_files(checkpoint)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_ends_quietly_and_can_be_repeated(server, hub, uri, checkpoint, work, number):
    pull, hub.front.rate = ("pull", uri, "--to", work / "to", "--server", server), SLOW
    with commands.started(*pull, stderr=subprocess.PIPE) as process:
        eventually(lambda: has_begun(hub))
        process.send_signal(number)
        printed, complaints = process.communicate(timeout=60)
    assert (process.returncode, printed) == (130, b"")
    assert b"Traceback" not in complaints
    assert digests_of_files(work / "to") == {}
    hub.front.rate = None
    assert commands.run(*pull).returncode == 0
    assert digests_of_files(work / "to") == digests_of_files(checkpoint)
