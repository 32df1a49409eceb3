"""Writers that fail, race and restart."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.conftest import NOBODY
from tests.support.archives import command, history, listed, names, save, save_all
from tests.support.layouts import assert_same_bytes, noise
from tests.support.steps import copy_of, cut
from tests.support.waiting import eventually
from weightwire.storage.archive import committing
from weightwire.storage.vaults.folder import FolderVault
from weightwire.transfer.verbs import saving

STEPS = history({"w": noise((40, 100), torch.bfloat16)}, 6)


class Death(BaseException):
    pass


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_writer_that_dies_at_any_write_leaves_all_or_nothing(alone, root, monkeypatch, ranks):
    for fatal in itertools.count():
        model, trainers, calls = f"m{fatal}", [alone() for _ in range(ranks)], itertools.count()
        save(trainers, model, 0, STEPS[0])

        def mortal(write, fatal=fatal, calls=calls):
            def call(*arguments):
                if next(calls) == fatal:
                    raise Death
                return write(*arguments)

            return call

        with monkeypatch.context() as patch:
            for verb in ("put", "create", "delete"):
                patch.setattr(FolderVault, verb, mortal(getattr(FolderVault, verb)))
            try:
                save(trainers, model, 1, STEPS[1])
                break
            except Death:
                pass
        if names(reader := alone(), model) == ["0"]:
            save(trainers, model, 1, expected := STEPS[5])
        else:
            expected = STEPS[1]
        assert_same_bytes(reader.pull(model, "1").tensors, expected)
    assert fatal == 3 * ranks + 3
    command(root, "prune", "--keep", 2, "--grace", 0)
    assert len(command(root, "verify")["versions"]) == 2 * (fatal + 1)
    assert len(list(root.glob("*/data/*"))) == 2 * (fatal + 1)
    assert not list(root.glob("*/ranks"))


def test_a_writer_that_is_killed_in_the_middle_of_a_file(alone, root, spawn):
    writer = spawn(NOBODY, archive=str(root))
    writer.begin("save_until_killed", "m", "0")
    eventually(lambda: [p for p in root.rglob(".*safetensors*") if p.stat().st_size > 1 << 20])
    os.kill(writer.process.pid, signal.SIGKILL)
    assert names(alone(), "m") == []
    save(alone(), "m", 0, STEPS[0])
    assert command(root, "prune", "--keep", 1)["freed_bytes"] == 0
    assert command(root, "prune", "--keep", 1, "--grace", 0)["freed_bytes"] > 1 << 20
    assert_same_bytes(alone().pull("m", "0").tensors, STEPS[0])


def outcome(call):
    try:
        return call()
    except ww.Conflict as conflict:
        return conflict


@pytest.mark.parametrize("is_rank", [False, True])
def test_two_writers_of_a_name_give_one_winner(alone, monkeypatch, is_rank):
    holdings = []
    for writer, step in enumerate(STEPS[:2]):
        place = {"world_size": 2, "run": str(writer)} if is_rank else {}
        if is_rank:
            alone().publish("m", "0", cut(step, 0, 2, 0), rank=0, **place).save()
            step, place = cut(step, 0, 2, 1), place | {"rank": 1}
        holdings.append(alone().publish("m", "0", step, **place))
    create, both = FolderVault.create, threading.Barrier(2, timeout=20)
    monkeypatch.setattr(FolderVault, "create", lambda *a: (both.wait(), create(*a))[1])
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(outcome, [holding.save for holding in holdings]))
    winner = outcomes.index(None)
    assert "Other bytes are archived" in str(outcomes[1 - winner])
    assert_same_bytes(alone().pull("m", "0").tensors, STEPS[winner])


def test_an_archived_copy_counts_as_a_holder_until_it_is_retired(connect, root, model):
    trainer, other = connect(archive=root), connect(archive=root)
    save_all(trainer, model, STEPS[:3])
    save(other, model, 1, STEPS[1])  # The same bytes are no conflict.
    with pytest.raises(ww.Conflict, match="archived"):
        other.publish(model, "1", STEPS[5])
    late = other.publish(model, "1", STEPS[1])
    trainer.retire(model, "1")
    assert names(other, model) == ["0", "2"]
    save(trainer, model, 1, STEPS[5])
    with pytest.raises(ww.Conflict):
        late.save()
    command(root, "prune", "--keep", 3, "--grace", 0)
    for version, step in (("1", STEPS[5]), ("2", STEPS[2])):  # The retired bytes are 2's base.
        assert_same_bytes(connect(archive=root).pull(model, version).tensors, step)


def test_a_job_is_not_completed_by_what_it_saved_before_it_restarted(alone, root, monkeypatch):
    def save_rank(rank, step):
        alone().publish("m", "0", cut(step, 0, 2, rank), rank=rank, world_size=2, run="r").save()

    save_rank(1, STEPS[0])
    (marker,) = root.glob("*/ranks/*/*/1-of-2.json")
    monkeypatch.setattr("weightwire.memory.jobs.is_run_of_job", lambda run: True)
    before_this_process = marker.stat().st_mtime - saving._age_of_job("r") - 30
    os.utime(marker, (before_this_process, before_this_process))
    save_rank(0, STEPS[1])
    assert names(alone(), "m") == []
    save_rank(1, STEPS[1])
    assert_same_bytes(alone().pull("m", "0").tensors, STEPS[1])


def test_the_coordinators_record_overrules_a_stale_marker(alone, connect, root, model):
    place = {"world_size": 2, "run": "reused"}
    alone().publish(model, "0", cut(STEPS[0], 0, 2, 0), rank=0, **place).save()
    ranks = [
        connect(archive=root).publish(model, "0", cut(STEPS[1], 0, 2, rank), rank=rank, **place)
        for rank in range(2)
    ]
    ranks[1].save()
    assert names(alone(), model) == []
    ranks[0].save()
    assert_same_bytes(alone().pull(model, "0").tensors, STEPS[1])
    assert [info.holders for info in connect(archive=root).versions(model)] == [3]


def test_a_step_that_is_done_again_is_not_mixed_with_the_first_try(alone):
    trainers = [alone(), alone()]

    def publish(rank, step):
        place = {"rank": rank, "world_size": 2, "run": "r"}
        return trainers[rank].publish("m", "0", cut(step, 0, 2, rank), **place)

    publish(0, STEPS[0]).save()
    publish(1, STEPS[0]).release()
    publish(1, STEPS[1]).release()
    publish(1, STEPS[1]).save()  # One rank may try again by itself.
    with pytest.raises(ww.NotFound):
        alone().pull("m", "0", timeout=0)
    publish(0, STEPS[1]).save()
    assert_same_bytes(alone().pull("m", "0").tensors, STEPS[1])


def test_a_reader_is_told_which_ranks_have_not_saved(alone):
    alone().publish("m", "0", cut(STEPS[0], 0, 3, 1), rank=1, world_size=3, run="r").save()
    with pytest.raises(ww.Unavailable, match="archive lacks ranks 0, 2"):
        alone().pull("m", "0", timeout=0)


@pytest.mark.parametrize("where", ["archive", "coordinator"])
def test_a_late_save_does_not_bring_a_retired_version_back(alone, connect, root, model, where):
    trainer, other = (
        (alone(), alone()) if where == "archive" else (connect(archive=root), connect())
    )
    late = trainer.publish(model, "0", STEPS[0])
    other.retire(model, "0")
    right = trainer.publish(model, "0", STEPS[1])
    with pytest.raises(ww.Conflict, match="retired"):
        late.save()
    right.save()
    assert_same_bytes(alone().pull(model, "0").tensors, STEPS[1])


def test_wait_keeps_the_order_of_versions_that_are_published_again_or_incomplete(
    alone, connect, root, model
):
    save_all(alone(), model, STEPS[:2])
    trainer = connect(archive=root)
    trainer.publish(model, "0", STEPS[0])
    trainer.publish(model, "2", cut(STEPS[2], 0, 2, 0), rank=0, world_size=2, run="r")
    for after in "12":
        with pytest.raises(ww.Unavailable, match="Nobody published"):
            connect(archive=root).wait(model, after, timeout=0)
    connect().retire(model, "1")  # With no archive, so that only the coordinator hears of it.
    trainer.publish(model, "1", STEPS[1])
    assert trainer.describe(model, "1").holders == 2


def test_ranks_that_leave_a_gap_are_never_complete(alone):
    alone().publish("m", "0", cut(STEPS[0], 0, 3, 0), rank=0, world_size=2, run="r").save()
    with pytest.raises(ww.LayoutMismatch, match="No rank holds"):
        alone().publish("m", "0", cut(STEPS[0], 0, 3, 2), rank=1, world_size=2, run="r").save()
    assert names(alone(), "m") == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_base_that_is_pruned_during_a_save(alone, root, monkeypatch, when):
    save(trainer := alone(), "m", 0, STEPS[0])
    mark, pruned = committing.Committer.mark, []

    def with_prune(*arguments):
        mark(*arguments) if when == "after" else None
        pruned.extend(command(root, "prune", "--keep", 0)["removed"])
        mark(*arguments) if when == "before" else None

    monkeypatch.setattr(committing.Committer, "mark", with_prune)
    save(trainer, "m", 1, STEPS[1])
    assert len(pruned) == 1
    assert_same_bytes(alone().pull("m", "1").tensors, STEPS[1])


def test_a_base_that_is_pruned_just_before_the_commit_keeps_its_data(alone, root, monkeypatch):
    save(trainer := alone(), "m", 0, STEPS[0])
    create = FolderVault.create
    monkeypatch.setattr(
        FolderVault, "create", lambda *a: command(root, "prune", "--keep", 0) and create(*a)
    )
    save(trainer, "m", 1, STEPS[1])
    assert [(each["version"], each["whole"]) for each in listed(root)] == [("1", False)]
    assert_same_bytes(alone().pull("m", "1").tensors, STEPS[1])


def test_names_stay_distinct_and_inside(alone, root):
    odd = ["a", "A", "a/b", "a b", "a.b", "..", "../../x", "/etc", ".", "\n", "x" * 4096]
    odd += ["\u00e9", "e\u0301"]
    tensors, client = [noise((4,), seed=seed) for seed in range(len(odd))], alone()
    for name, tensor in zip(odd, tensors, strict=True):
        save(client, name, "v", {"w": tensor})
        save(client, "m", name, {"w": tensor})
        save(client, "n", "v", {"w": tensor}, variant=name)
    assert names(client, "m") == odd
    for name, tensor in zip(odd, tensors, strict=True):
        for model, version, variant in ((name, "v", ""), ("m", name, ""), ("n", "v", name)):
            assert_same_bytes(client.pull(model, version, variant=variant).tensors, {"w": tensor})
    assert list(root.parent.iterdir()) == [root]
    assert all(part == part.lower() for p in root.rglob("*") for part in p.relative_to(root).parts)


def test_changed_or_freed_tensors_are_not_saved(alone, root):
    for version, spoil in enumerate([torch.Tensor.neg_, lambda t: t.untyped_storage().resize_(0)]):
        holding = alone().publish("m", str(version), live := copy_of(STEPS[0]))
        spoil(live["w"])
        with pytest.raises(ww.Conflict, match="'w' has changed"):
            holding.save()
    assert not [path for path in root.rglob("*") if path.is_file()]


def test_a_delta_from_a_base_that_was_written_to_is_not_saved(alone):
    with (trainer := alone()).publish("m", "0", STEPS[0], delta=True) as holding:
        holding.save()
        base = holding.tensors
    base["w"].view(torch.int16)[0, 0] += 1
    save(trainer, "m", 1, STEPS[1])
    assert_same_bytes(alone().pull("m", "1").tensors, STEPS[1])


def test_who_can_save(alone, connect, root, model, tmp_path):
    for rank in range(2):
        holding = connect().publish(
            model, "0", cut(STEPS[0], 0, 2, rank), rank=rank, world_size=2, run="r"
        )
    with pytest.raises(ww.InvalidInput, match="WEIGHTWIRE_ARCHIVE"):
        holding.save()
    reader = connect(archive=root)
    with pytest.raises(ww.InvalidInput, match="only part"):
        reader.pull(model, "0", cut(STEPS[1], 1, 2, 0)).save()
    with reader.pull(model, "0") as whole:
        whole.save()
    with pytest.raises(ww.InvalidInput, match="before release"):
        whole.save()
    assert_same_bytes(alone().pull(model, "0").tensors, STEPS[0])

    (folder := tmp_path / "files").mkdir()
    (folder / "config.json").write_text("{}")
    reader.publish(model, "0", folder, variant="files").save()
    alone().pull(model, "0", tmp_path / "copy", variant="files")
    assert (tmp_path / "copy" / "config.json").read_text() == "{}"
    assert alone().versions(model)[0].variants == ("", "files")
