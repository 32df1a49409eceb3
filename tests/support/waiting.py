import secrets
import signal
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from weightwire.telemetry import progress_listener

_given = set()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def kill(worker):
    worker.process.kill()
    worker.process.wait()


def pause(worker):
    worker.process.send_signal(signal.SIGSTOP)
    eventually(lambda: is_stopped(worker))


def is_stopped(worker):
    """Every thread of it."""
    with suppress(FileNotFoundError, ProcessLookupError):  # One has just ended.
        tasks = Path(f"/proc/{worker.process.pid}/task").iterdir()
        return {(task / "stat").read_text().rpartition(") ")[2][0] for task in tasks} == {"T"}
    return False


def free_port():
    """Below the range from which the kernel hands out ports, so that it stays free."""
    while True:
        if (port := secrets.choice(range(20_000, 32_768))) not in _given:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given.add(port)
                return port


@contextmanager
def after_first_piece(action):
    """Run `action` in the middle of the pull that starts inside. No other piece counts then."""
    ran = []

    def listener(done, total):
        if not ran:
            ran.append(done < total)
            action()

    previous = progress_listener.set(listener)
    try:
        yield
    finally:
        progress_listener.reset(previous)
    assert ran == [True], "the pull did not have a middle"
