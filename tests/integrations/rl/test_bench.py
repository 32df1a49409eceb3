import json
import re
import subprocess
import sys
from functools import cache

import pytest
import torch

import weightwire as ww
from weightwire.cli.bench.common import require_step
from weightwire.cli.bench.models import Model, chunk
from weightwire.cli.bench.run import run_bench
from weightwire.cli.bench.sync.suite import PARTS
from weightwire.cli.bench.sync.table import say_results
from weightwire.cli.worker import Worker, results_of


@cache
def measured(part):
    """Dense, because it has large and small tensors, split either way and not at all."""
    flags = ["--part", part, "--shape", "dense", "--size", "5MB", "--rounds", "1", "--json"]
    command = [sys.executable, "-m", "weightwire", "bench", "--suite", "sync", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)[part]


def test_every_method_moves_a_step():
    dense = measured("steps")["dense"]
    assert {method: len(times) for method, times in dense["seconds"].items()} == dict.fromkeys(
        ["local", "tcp", "checkpoint", "broadcast"], 1
    )
    assert dense["kept_bytes"] > dense["nbytes"]  # Both readers keep the norms.
    # No upper bound, for other programs may be using loopback too.
    assert dense["loopback_bytes"]["tcp"][0] > dense["kept_bytes"]
    assert dense["stages"]["tcp"][0]["reader"].keys() >= {"planning", "wire"}


def test_columns_are_runs_of_2_kib():
    assert measured("slices")["run_bytes"] == 2048


def test_plans_double_in_size():
    sizes = [(p["ranks"], p["split_tensors"], p["whole_tensors"]) for p in measured("plans")]
    assert sizes == [(256, split, 99 * split) for split in (6, 12, 24)]


def test_the_table_judges_every_target_but_those_of_a_smaller_plan(capsys):
    say_results({part: measured(part) for part in PARTS})
    table = capsys.readouterr().out
    assert re.findall(r"^(\S.*?)  .*(?:met|MISSED)$", table, re.MULTILINE) == [
        "dense: bytes on the wire, against those kept",
        "dense: local, against checkpoint",
        "dense: tcp, against checkpoint",
        "dense: local, against broadcast",
        "dense: tcp, against broadcast",
        "columns: local, against rows",
        "columns: tcp, against rows",
    ]
    assert "plan: first" in table and "plan: cached" in table


@pytest.mark.parametrize("shape", ["dense", "moe", "matrices"])
def test_a_stale_step_another_slice_or_one_wrong_bit_is_noticed(shape):
    def half(rank):
        return Model(shape, 1 << 20, lambda _, size: chunk(size, len(size) - 1, rank, 2))

    first, received, other = half(0), half(0), half(1)
    received.advance()
    require_step(received, 1, first)
    list(received.tensors.values())[-1].view(torch.int16)[-1, -1] ^= 1
    for model, step in [(first, 1), (other, 0), (received, 1)]:
        with pytest.raises(ww.TransferFailed, match="wrong bytes"):
            require_step(model, step, first)


def test_a_dead_rank_is_reported_while_another_still_waits():
    with Worker("threading:Event") as waiting, Worker("threading:Event") as dead:
        waiting.begin("wait")
        dead.process.kill()
        try:
            with pytest.raises(ww.Unavailable, match="ended with status"):
                results_of([waiting, dead])
        finally:
            waiting.process.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"suite": "all"}, "no suite 'all': choose pull or sync"),
        ({"suite": "sync", "parts": ["plan"]}, "no part 'plan': choose steps, slices or plans"),
        ({"parts": ["plans"]}, "add `--suite sync`"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    with pytest.raises(ww.InvalidInput, match=message):
        run_bench(None, "1MB", 1, False, **flags)
