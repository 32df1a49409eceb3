"""A pull moves nothing that is already in its destination, so it must not mistake what is."""

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.files import read_files, write_checkpoint
from tests.support.hub import use_in_this_process
from tests.support.layouts import assert_same_bytes, blank_like
from weightwire.storage.names import FILES
from weightwire.transfer.reading.sources import Sources

STEPS = {step: layouts.plain(step, count=2, size=1000) for step in (100, 200)}


@pytest.fixture
def repository(hub, model, tmp_path, monkeypatch):
    """One commit, with a folder for each step."""
    use_in_this_process(hub, tmp_path / "cache", monkeypatch)
    monkeypatch.setenv("WEIGHTWIRE_CACHE_DIR", str(tmp_path / "own-cache"))
    for step, tensors in STEPS.items():
        write_checkpoint(tmp_path / f"repo/{step}", tensors)
    return hub.put(tmp_path / "repo", f"hf://org/{model}")


def test_two_folders_of_one_commit_are_other_tensors(connect, repository):
    client, into = connect(), blank_like(STEPS[100])
    for step, tensors in STEPS.items():
        client.load(f"{repository}/{step}", into)
        assert_same_bytes(into, tensors)


def test_two_folders_of_one_commit_are_other_files(connect, repository, tmp_path):
    for step in STEPS:
        held = connect().fetch(f"{repository}/{step}")
        connect().pull(held.model, held.version, tmp_path / "into", variant=FILES)
        assert read_files(tmp_path / "into") == read_files(tmp_path / f"repo/{step}")


def test_a_rank_does_not_keep_its_bytes_for_a_name_that_is_published_again(
    connect, model, monkeypatch
):
    ours, theirs = ({"w": ww.Shard(torch.zeros(4), (at,), (8,))} for at in (0, 4))
    client, other, join = connect(), connect(), Sources.join
    second = other.publish(model, "1", theirs, rank=1, world_size=2, run="a")
    client.publish(model, "1", ours, rank=0, world_size=2, run="a")

    def join_late(*arguments):
        join(*arguments)
        second.release()
        other.retire(model, "1")
        other.publish(model, "1", {"w": torch.ones(8)})

    monkeypatch.setattr(Sources, "join", join_late)
    client.pull(model, "1", ours)
    assert torch.equal(ours["w"].tensor, torch.ones(4))
