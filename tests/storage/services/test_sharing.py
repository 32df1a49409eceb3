"""Readers in processes of their own share the reading of one origin."""

import itertools
import signal
import threading
import time
from collections import Counter

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.files import read_files, sha256_of, write_checkpoint
from tests.support.waiting import eventually, kill, pause
from weightwire.cli.worker import call_all, results_of
from weightwire.transfer.origins.helpers import Helpers

TENSORS = layouts.plain(count=24)
NBYTES = 48_000_000


@pytest.fixture
def fleet(spawn_many, server, hub, tmp_path):
    def start(count, **settings):
        each = [{"name": f"reader-{n}", **settings} for n in range(count)]
        workers = spawn_many(server, each, env=hub.env(tmp_path / "cache"))
        call_all(workers, "resolve", hub.put(write_checkpoint(tmp_path / "warm", {})))
        return workers

    return start


def by_source(report):
    return Counter({source["name"]: source["nbytes"] for source in report["sources"]})


def start_behind_a_head(workers, hub, verb, *arguments):
    hub.front.rate = 15e6
    for number, worker in enumerate(workers):
        worker.begin(verb, *(each(number) if callable(each) else each for each in arguments))
        eventually(lambda: hub.front.bytes_served() > 1e6)


def test_followers_read_the_origin_for_their_head(fleet, hub, tmp_path):
    uri, workers = hub.put(write_checkpoint(tmp_path / "repo", TENSORS, 3)), fleet(4)
    start_behind_a_head(workers, hub, "load", uri)
    reports = results_of(workers)
    assert all(report["sha256"] == sha256_of(TENSORS) for report in reports)
    assert by_source(reports[0]).keys() == {"storage", "reader-1", "reader-2", "reader-3"}
    assert not any("storage" in by_source(report) for report in reports[1:])
    assert hub.front.bytes_served() < 1.01 * NBYTES


def test_files_are_shared_in_the_same_way(fleet, hub, tmp_path):
    uri, workers = hub.put(write_checkpoint(tmp_path / "repo", TENSORS, 3)), fleet(3)
    start_behind_a_head(workers, hub, "fetch", uri, lambda n: str(tmp_path / f"to-{n}"))
    assert len(by_source(results_of(workers)[0])) == 3
    assert all(read_files(tmp_path / f"to-{n}") == read_files(tmp_path / "repo") for n in range(3))
    assert hub.front.bytes_served() < 1.01 * NBYTES


@pytest.mark.parametrize("victim", [0, 1], ids=["head", "helper"])
@pytest.mark.parametrize("harm", [kill, pause])
def test_others_take_over_from_one_that_dies_or_pauses(fleet, hub, tmp_path, harm, victim):
    uri = hub.put(write_checkpoint(tmp_path / "repo", TENSORS))
    workers = fleet(3, stall_timeout=1, dial_timeout=1, storage_connections=4)
    start_behind_a_head(workers, hub, "load", uri)
    eventually(lambda: hub.front.bytes_served() > NBYTES / 2)
    harm(harmed := workers.pop(victim))
    hub.front.rate = None
    assert all(report["sha256"] == sha256_of(TENSORS) for report in results_of(workers))
    assert hub.front.bytes_served() < 1.45 * NBYTES  # Starting again would make it 1.5.
    if harm is pause:
        harmed.process.send_signal(signal.SIGCONT)
        assert harmed.result()["sha256"] == sha256_of(TENSORS)


def test_a_helper_that_storage_refuses_is_passed_over(spawn, server, fleet, hub, tmp_path):
    uri, (head,) = hub.put(write_checkpoint(tmp_path / "repo", TENSORS)), fleet(1)
    offline = spawn(server, env=hub.env(tmp_path / "other") | {"HF_HUB_OFFLINE": "1"})
    start_behind_a_head([head, offline], hub, "load", uri)
    first, second = results_of([head, offline])
    assert first["sha256"] == second["sha256"] == sha256_of(TENSORS)
    assert "HF_HUB_OFFLINE" in first["fallbacks"][0]


def test_a_helper_that_waits_for_storage_keeps_its_pieces(fleet, hub, tmp_path):
    uri = hub.put(write_checkpoint(tmp_path / "repo", TENSORS))
    workers, resumed = fleet(2, stall_timeout=0.6, storage_connections=4), threading.Event()
    start_behind_a_head(workers, hub, "load", uri)
    eventually(lambda: hub.front.bytes_served() > NBYTES / 2)
    hub.front.fault = lambda _: None if resumed.is_set() else (429, {"Retry-After": 4})
    time.sleep(1)
    resumed.set()
    assert [report["fallbacks"] for report in results_of(workers)] == [[], []]
    assert hub.front.bytes_served() < 1.01 * NBYTES


# Nobody waits for a second layout, so what is asked for before it comes is read again. That grows
# with the connections, and 16 of them span much of so small a model.
@pytest.mark.parametrize(
    ("layout", "connections"),
    [([(0, 4), (1, 4), (2, 4), (3, 4)], 16), ([(0, 1), (0, 2), (1, 2)], 4)],
)
def test_ranks_of_any_layout_read_one_copy_between_them(fleet, hub, tmp_path, layout, connections):
    shapes = {f"{n}.{'cols' if n % 2 else 'rows'}": (1024, 1024) for n in range(12)}
    shapes |= {f"small.{n}.{'cols' if n % 2 else 'rows'}": (64, 128) for n in range(100)}
    whole = {name: layouts.noise(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    uri, workers = (
        hub.put(write_checkpoint(tmp_path / "repo", whole, 2)),
        fleet(len(layout), buffer_bytes="64MiB", storage_connections=connections),
    )
    for worker, (rank, size) in zip(workers, layout, strict=True):
        worker.begin("prepare_rank", rank, size, shapes)
    results_of(workers)
    hub.front.rate = 25e6
    for report, (rank, size) in zip(call_all(workers, "load_rank", uri), layout, strict=True):
        expected = {n: t.chunk(size, int("cols" in n))[rank] for n, t in whole.items()}
        assert report["sha256"] == sha256_of(expected)
    copies = hub.front.bytes_served() / sum(tensor.nbytes for tensor in whole.values())
    assert copies < (1.1 if len(layout) == 4 else 1.3)  # Alone they would read 2.5.


def test_a_rank_that_comes_while_owners_are_chosen_is_one_of_them(
    fleet, hub, connect, tmp_path, monkeypatch
):
    shapes = {f"{n}.cols": (512, 512) for n in range(16)}
    whole = {name: layouts.noise(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    uri, (late,) = hub.put(write_checkpoint(tmp_path / "repo", whole)), fleet(1)
    late.call("prepare_rank", 1, 2, shapes)
    for name, value in hub.env(tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    muster, musters, dealt_again = Helpers._muster, itertools.count(), threading.Event()

    def hold_back(request):  # Or the other would finish and leave meanwhile.
        dealt_again.wait(10)

    def muster_and_then_hear_of_it(helpers, *arguments):
        members, number = muster(helpers, *arguments), next(musters)
        if number == 0:
            hub.front.fault, hub.front.rate = hold_back, 25e6
            late.begin("load_rank", uri)
            eventually(lambda: helpers._roster.swarm.members)
        elif number == 1:
            time.sleep(0.3)  # The lanes act on the first deal.
        else:
            dealt_again.set()
        return members

    monkeypatch.setattr(Helpers, "_muster", muster_and_then_hear_of_it)
    into = {name: ww.Shard(torch.zeros(512, 256), (0, 0), shape) for name, shape in shapes.items()}
    connect().load(uri, into)
    ours = sha256_of({name: shard.tensor for name, shard in into.items()})
    for rank, got in enumerate([ours, late.result()["sha256"]]):
        assert got == sha256_of({name: t.chunk(2, 1)[rank] for name, t in whole.items()})
    assert hub.front.bytes_served() < 1.1 * sum(tensor.nbytes for tensor in whole.values())
