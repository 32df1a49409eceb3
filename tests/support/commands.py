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
def running(*arguments, stderr=None):
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE, stderr=stderr
    ) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0


def assert_one_sentence(result, message):
    assert result.returncode == 1
    assert not result.stdout
    assert re.fullmatch(f"error: .*{message}.*\\.\n", result.stderr), result.stderr
