import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.reliability.environments.hosts import strange_host
from tests.reliability.environments.journey import digests_of_files

HERE = "tests.reliability.environments"


@pytest.fixture(scope="session")
def arrays():
    random = np.random.default_rng(0)
    return {f"layers.{n}.weight": random.random((700, 1000 + n), np.float32) for n in range(8)}


@pytest.fixture
def work():
    """Unlike `tmp_path`, it is open to every user."""
    with tempfile.TemporaryDirectory(prefix="weightwire-") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture
def checkpoint(work, arrays):
    (folder := work / "checkpoint").mkdir()
    save_file(arrays, folder / "model.safetensors")
    (folder / "model.safetensors").chmod(0o644)
    (folder / "config.json").write_text("{}")
    return folder


class Host:
    """Its Hub has the checkpoint as org/model. Its home is empty, and has every cache."""

    def __init__(self, stack, enter, ip, checkpoint, arrays):
        self.enter, self.checkpoint, self.work, self._arrays = (
            enter,
            checkpoint,
            checkpoint.parent,
            arrays,
        )
        command = [*enter, sys.executable, "-m", f"{HERE}.servers", checkpoint, ip]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._servers = stack.enter_context(subprocess.Popen(command, **pipes))
        self.urls = json.loads(self._servers.stdout.readline())
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))}
        self.env |= {"HOME": str(self.work / "home"), "HF_ENDPOINT": self.urls["hub"]}

    def run(self, *arguments, under=(), python=sys.executable, **env):
        command = [*self.enter, *under, python, *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 500}
        return subprocess.run(command, env=self.env | env, **options)

    def command(self, *arguments, **options):
        return self.run("-m", "weightwire", *arguments, **options)

    def journey(self, *, uris=("org/model",), flags=(), **options):
        """Runs it, and compares all that arrived with the checkpoint."""
        lists = json.dumps(uris), json.dumps(flags)
        result = self.run("-m", f"{HERE}.journey", self.checkpoint, self.work, *lists, **options)
        assert result.returncode == 0, result.stderr
        print(result.stdout, result.stderr)
        assert "Traceback" not in result.stderr
        outcome = json.loads((self.work / "outcome.json").read_text())
        tensors = {name: hashlib.sha256(array).hexdigest() for name, array in self._arrays.items()}
        for kind, expected in ("tensors", tensors), ("files", digests_of_files(self.checkpoint)):
            assert len(outcome[kind]) > len(uris)
            assert outcome[kind] == dict.fromkeys(outcome[kind], expected)
        assert outcome["ways"]["tcp"] == ["tcp"]
        assert "storage" not in outcome["ways"]["command"]
        return outcome

    def places_asked_of_the_proxy(self):
        return json.loads(self._servers.communicate(b"?")[0])


@pytest.fixture
def host(work, checkpoint, arrays):
    """`host(*steps)` makes one. With `shares_network` it is this very machine."""
    (work / "home").mkdir()
    (work / "home").chmod(0o777)
    with ExitStack() as stack:

        def make(*steps, ip="127.0.0.1", shares_network=False):
            enter = [] if shares_network else stack.enter_context(strange_host(*steps))
            return Host(stack, enter, ip, checkpoint, arrays)

        yield make
