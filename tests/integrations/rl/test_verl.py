"""The checkpoint engine in a Ray job, driven by verl's own manager.

Each process takes seconds to import verl, so all tests share one job, and the last one kills it.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightwire as ww
from tests.support.loopback import loopback_only
from tests.support.verl_model import TOKENS, Policy
from weightwire.cli.worker import Worker
from weightwire.integrations.verl.shares import share_of

VERL = Path(__file__).parents[3] / ".venv-verl"
PATIENT = {"timeout": 100, "stall_timeout": 100}  # Only a failure waits this long.
HASTY = {"timeout": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("verl")


@pytest.fixture(scope="module")
def driver(folder):
    if not (VERL / "verl").is_dir():
        pytest.skip("needs verl, which `make test-rl` installs")
    (packages := folder / "packages").mkdir()
    for package in VERL.iterdir():
        if package.name != "tests":  # verl's own, which would hide ours.
            (packages / package.name).symlink_to(package)
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home, loopback_only() as namespace:
        # Without this file in the home folder, Ray asks the clouds' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join([*namespace.enter, sys.executable])} "$@"')
        python.chmod(0o700)
        environment = {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(packages)]),
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        with Worker("tests.support.verl_job:Job", python=str(python), env=environment) as driver:
            driver.modules = driver.call("modules")
            driver.call("start", str(folder))
            yield driver
            driver.process.kill()


@pytest.fixture
def update(driver, folder):
    """Train to new weights and update. If that succeeds, check what the workers have."""

    def update(step, workers=(0, 1), expect=lambda name, tensor: tensor, model=None, **how):
        model = model or Policy()
        model.shift.random_(1000)
        save_file(model.state_dict(), folder / "trained")
        if error := driver.call("update", str(folder / "trained"), step, workers, **how):
            return error
        expected = {name: expect(name, tensor) for name, tensor in model.state_dict().items()}
        model.load_state_dict(expected)
        for worker in workers:
            received = load_file(folder / f"received-{worker}")
            torch.testing.assert_close(received.pop("logits"), model(TOKENS))
            torch.testing.assert_close(received, expected, rtol=0, atol=0)
        return None

    return update


def test_the_plug_in_loads_next_to_nothing(driver):
    modules = driver.modules
    during_import = modules[: modules.index("verl")]
    assert "weightwire.integrations.verl" in during_import
    assert "verl.checkpoint_engine.base" not in during_import
    assert "weightwire.integrations.verl.engine" in modules
    assert not {"weightwire.client", "weightwire.settings"} & set(modules)


def test_steps_may_repeat_or_lack_a_number_while_workers_come_and_go(driver, update):
    driver.call("configure", PATIENT)
    for step, workers in [(None, [0]), (None, [0, 1]), (7, [1]), (7, [1, 0]), (2, [0])]:
        assert update(step, workers) is None


def test_a_named_coordinator_and_a_cast(driver, update):
    server = driver.call("serve")
    casts = {"head.*": None, "*": "bfloat16"}
    driver.call(
        "configure", {**PATIENT, "server": server, "token": "t", "model": "mine", "dtype": casts}
    )

    def cast(name, tensor):
        return tensor if name in ("head.weight", "shift") else tensor.bfloat16()

    assert update(5, expect=cast) is None
    ((version, holders),) = driver.call("holders", server, "mine").items()
    assert version.startswith("step-5-") and holders == 0


def test_deltas_reach_a_worker_that_has_the_last_version_and_a_new_one_gets_all(driver, update):
    driver.call("configure", {**PATIENT, "delta": True, "transport": "tcp"})
    model = Policy()
    assert update(1, [0], model=model) is None
    for parameter in model.parameters():
        parameter.data.view(-1)[::100] += 1
    assert update(2, [0, 1], model=model) is None
    assert 0 < driver.call("pulled_share", 0) < 0.05
    assert driver.call("pulled_share", 1) > 0.95


def test_two_jobs_share_a_coordinator_and_a_step(driver):
    received, again = driver.call("two_jobs_at_once", driver.call("serve"))
    assert received == [{"w": [0]}, {"w": [1]}]
    assert "not set up for an update" in again


def test_ranks_that_give_different_tensors_are_refused_unless_one_sends_all(driver, update):
    driver.call("configure", PATIENT)
    assert "spread=false" in update(1, [0], faults=[None, "omits"])
    assert driver.call("outcome", 0)[0] == 0
    assert update(1) is None
    driver.call("configure", {**PATIENT, "spread": False})
    assert update(1, faults=[None, "omits"]) is None
    assert driver.call("have_drained") == [True, True]


def test_a_rank_that_fails_still_joins_the_collectives(driver, update):
    driver.call("configure", HASTY)
    assert update(1, [0], faults=[None, "repeats"])
    assert driver.call("have_drained") == [True, True]
    count, error = driver.call("outcome", 0)
    assert count == 0 and error.startswith(("Unavailable", "NotFound"))


@pytest.mark.parametrize(
    ("engine_kwargs", "message"),
    [
        ({"timout": 3}, "did you mean 'timeout'"),
        ({"dtype": "int8"}, "weightwire.dtype='int8' is invalid"),
        ({"dtype": ["bfloat16"]}, "weightwire.dtype=.* is invalid"),
        ({"spread": "no"}, "expected true or false"),
        ({"delta": 1}, "weightwire.delta=1 is invalid"),
        ({"device": "gpu"}, "expected cpu, cuda"),
        ({"peers": "127.0.0.1:9"}, "unset `peers`"),
    ],
)
def test_bad_options_are_refused_at_the_start(driver, engine_kwargs, message):
    with pytest.raises(ww.InvalidInput, match=message):
        driver.call("make_engine", engine_kwargs)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("base.py", "global_steps: int | None", "step: int | None", "takes (weights, step)"),
        ("base.py", "def finalize(", "def finish(", "an engine also needs finish"),
        ("__init__.py", "    CheckpointEngine,\n", "", "it cannot be registered"),
    ],
)
def test_a_verl_whose_hooks_moved_is_named_and_keeps_its_other_backends(
    driver, tmp_path, file, old, new, message
):
    copy = shutil.copytree(VERL / "verl/checkpoint_engine", tmp_path / "checkpoint_engine")
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    said = driver.call("import_edited", str(tmp_path))
    assert "tested with verl 0.9.1, and in verl 9.9" in said and message in said


@pytest.mark.parametrize("ranks", [1, 3, 8, 200])
def test_each_tensor_goes_to_one_rank_and_the_shares_are_even(ranks):
    sizes = torch.randint(1000, (100,), generator=torch.Generator().manual_seed(ranks)).tolist()
    weights = [(str(index), torch.empty(size)) for index, size in enumerate(sizes)]
    shares = [list(share_of(weights, rank, ranks))[:-1] for rank in range(ranks)]
    assert sorted(int(name) for share in shares for name, _ in share) == list(range(100))
    loads = [sum(len(tensor) for _, tensor in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes)


def test_each_death_is_an_error_and_not_a_hang(driver, update):
    driver.call("configure", PATIENT)
    assert "actor died" in update(1, victim="itself")
    driver.call("outcome", 0)
    assert update(1, [0]) is None

    driver.call("configure", HASTY, workers=1)
    assert update(2, [0], faults=[None, "dies"])
    count, error = driver.call("outcome", 0)
    assert count == 0 and error.startswith(("Unavailable", "NotFound"))

    # The coordinator goes with rank 0, while most layers are still to be read.
    driver.call("configure", {"timeout": 3, "buffer_bytes": "1MiB"}, ranks=1, workers=1)
    assert update(3, [0], faults=["is alone"], victim="trainer 0")
    count, error = driver.call("outcome", 0)
    assert count > 0 and error.startswith("TransferFailed")
