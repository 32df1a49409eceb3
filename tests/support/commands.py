"""Running the `weightwire` command."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "weightwire"]


def run(*arguments, **env):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=110,
    )


@contextmanager
def started(*arguments, stderr=None, **env):
    """Yields the process, which is killed if it outlives the block."""
    command = [*COMMAND, *map(str, arguments), "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=stderr, env=os.environ | env
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def when_ready(process):
    return json.loads(process.stdout.readline())


@contextmanager
def running(*arguments, stderr=None):
    with started(*arguments, stderr=stderr) as process:
        yield when_ready(process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0


def assert_one_sentence(result, message):
    assert result.returncode == 1
    assert not result.stdout
    assert re.fullmatch(f"error: .*{message}.*\\.\n", result.stderr), result.stderr
