"""The RL example, run with the commands that its README gives."""

import faulthandler
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.loopback import loopback_only
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent.parent
EXAMPLE = Path("examples/rl_loop")
STEP = re.compile(r"step +\d+ +reward (\S+) .* log-prob gap (\S+) +samples from workers \[(.*)\]")


@pytest.fixture
def run(tmp_path):
    # On a busy machine pytest's watchdog would exit first, and leave the example running.
    faulthandler.cancel_dump_traceback_later()
    # Without this file in the home folder, Ray asks the clouds' metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        **os.environ,
        "HOME": str(tmp_path),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }

    def run(launcher, root=ROOT):
        readme = (ROOT / EXAMPLE / "README.md").read_text()
        (command,) = re.findall(rf"^\w+ .*{EXAMPLE}/with_{launcher}\.py$", readme, re.MULTILINE)
        # A file, because a process that was left behind would keep a pipe open.
        log = tmp_path / "output"
        with loopback_only() as namespace, log.open("w") as output:
            try:
                code = subprocess.call(
                    [*namespace.enter, *shlex.split(command)],
                    cwd=root,
                    env=environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=600,
                )
                eventually(lambda: not namespace.processes())
            finally:
                print(log.read_text(), "Still running:", namespace.processes())
        return code, log.read_text()

    return run


@pytest.mark.parametrize(
    ("launcher", "death"),
    [("torchrun", "its ranks ended with [-9, -9]"), ("ray", "The actor died unexpectedly")],
)
def test_the_reward_rises_while_workers_come_and_go(run, launcher, death):
    code, output = run(launcher)
    assert code == 0
    rewards, gaps, workers = zip(*STEP.findall(output), strict=True)
    assert float(rewards[0]) < 0.15 and float(rewards[-1]) > 0.75
    assert all(float(gap) <= 1e-4 for gap in gaps)
    assert f"worker 2 died: {death}" in output
    assert workers == ("1, 2",) * 8 + ("1",) * 4 + ("1, 3",) * 12


def test_a_misplaced_weight_stops_the_run(run, tmp_path):
    """The gap in log-probs is a real check: it sees K and V change places."""
    model = shutil.copytree(ROOT / EXAMPLE, tmp_path / EXAMPLE) / "parallel_llama.py"
    model.write_text(model.read_text().replace("q, k, v = self.qkv", "q, v, k = self.qkv"))
    code, output = run("torchrun", root=tmp_path)
    assert code != 0
    assert "The samples are off policy" in output
    assert not STEP.search(output)
