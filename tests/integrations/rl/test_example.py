"""The RL example, run with the commands that its README gives."""

import faulthandler
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.loopback import loopback_only
from tests.support.stores import BUCKET
from tests.support.tiny_models import loaded
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]
EXAMPLE = Path("examples/rl_loop")
STEP = re.compile(
    r"step +\d+ +reward (\S+) .* fetched +(\d+)% +log-prob gap (\S+) +samples from workers \[(.*)\]"
)
KILLED = "its ranks ended with [-9, -9]"
SERVE_MINIO = """
import json, sys
from tests.support.stores import minio
with minio() as store:
    print(json.dumps(store.env), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def namespace():
    with loopback_only() as namespace:
        yield namespace


@contextmanager
def minio_in(namespace):
    """Yields the variables that lead to it."""
    command = [*namespace.enter, sys.executable, "-c", SERVE_MINIO]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield json.loads(server.stdout.readline())


@pytest.fixture
def run(namespace, tmp_path):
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

    def run(ending, root=ROOT, **variables):
        """The README's one command that ends so."""
        readme = (ROOT / EXAMPLE / "README.md").read_text()
        (command,) = re.findall(rf"^\w+ .*{re.escape(ending)}$", readme, re.MULTILINE)
        # A file, because a process that was left behind would keep a pipe open.
        log, before = tmp_path / "output", namespace.processes().keys()
        with log.open("w") as output:
            try:
                code = subprocess.call(
                    [*namespace.enter, "sh", "-c", f"exec {command}"],
                    cwd=root,
                    env=environment | variables,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=600,
                )
                eventually(lambda: namespace.processes().keys() <= before)
            finally:
                print(log.read_text(), "Still running:", namespace.processes())
        return code, log.read_text()

    return run


def assert_learned(output, death):
    rewards, _, gaps, workers = zip(*STEP.findall(output), strict=True)
    assert float(rewards[0]) < 0.15 and float(rewards[-1]) > 0.75
    assert all(float(gap) <= 1e-4 for gap in gaps)
    assert f"worker 2 died: {death}" in output
    assert workers == ("1, 2",) * 8 + ("1",) * 4 + ("1, 3",) * 12


def test_the_reward_rises_while_workers_come_and_go(run):
    code, output = run("with_ray.py")
    assert code == 0
    assert_learned(output, "The actor died unexpectedly")


def test_deltas_in_minio_are_enough_and_the_export_has_the_trainers_logits(
    run, namespace, tmp_path
):
    with minio_in(namespace) as variables:
        variables["ARCHIVE"] = f"s3://{BUCKET}/run"
        code, output = run('with_torchrun.py --archive "$ARCHIVE"', **variables)
        assert code == 0
        assert run('--to policy --archive "$ARCHIVE"', root=tmp_path, **variables)[0] == 0
    assert_learned(output, KILLED)
    fetched = sorted(int(percent) for _, percent, _, _ in STEP.findall(output))
    # Not all: a new worker has no base, and now and then a version is saved whole.
    assert fetched[0] > 0 and fetched[17] < 25 and fetched[-1] >= 100

    (printed,) = re.findall(r"^logits of step-24: (.*)$", output, re.MULTILINE)
    expected = torch.tensor(list(map(float, printed.split())))
    logits = loaded(tmp_path / "policy")(torch.arange(16)[None]).logits[0, -1]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_the_run_outlasts_a_worker_and_stops_at_a_misplaced_weight(run, tmp_path):
    """The gap in log-probs is a real check: it sees K and V change places, here from step 9."""
    rollout = shutil.copytree(ROOT / EXAMPLE, tmp_path / EXAMPLE) / "rollout.py"
    swap = """{
        name.replace("k_proj", "v_proj") if "k_proj" in name else name.replace("v_proj", "k_proj"):
        view for name, view in self.model.views().items()
    } if version == "step-9" else self.model.views()"""
    rollout.write_text(rollout.read_text().replace("self.model.views()", swap))
    code, output = run("with_torchrun.py", root=tmp_path)
    assert code != 0
    assert f"worker 2 died: {KILLED}" in output
    assert "The samples are off policy" in output
    assert [workers for *_, workers in STEP.findall(output)] == ["1, 2"] * 8 + ["1"]
