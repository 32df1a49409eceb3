"""`wait` finds an archive's newest version without listing them all."""

import shutil

import pytest
import torch

import weightwire as ww
from tests.support.archives import command, flip, save
from weightwire.storage.archive.newest import KEPT
from weightwire.storage.archive.versions import Archive

WEIGHTS = {"w": torch.ones(4)}
COUNT = 2 * KEPT + 1


@pytest.fixture
def trainer(alone):
    trainer = alone()
    for version in range(COUNT):
        save(trainer, "m", version, WEIGHTS)
    return trainer


def test_wait_lists_no_versions(trainer, alone, root, monkeypatch):
    save(trainer, "m", "later", WEIGHTS, variant="other")
    monkeypatch.delattr(Archive, "listed")
    assert alone().wait("m") == alone().wait("m", "0") == str(COUNT - 1)
    with pytest.raises(ww.Unavailable, match="Nobody published"):
        alone().wait("m", str(COUNT - 1), timeout=0)
    assert len(list(root.glob("*/newest/*"))) == KEPT


def test_the_newest_is_found_however_many_are_retired(alone):
    late = (trainer := alone()).publish("m", "early", WEIGHTS)
    for version in range(COUNT):
        save(trainer, "m", version, WEIGHTS)
    for version in reversed(range(COUNT)):
        assert alone().wait("m") == str(version)
        trainer.retire("m", str(version))
        if version == KEPT:
            late.save()
    assert alone().wait("m") == "early"


def test_an_older_save_hides_nothing_in_a_copy_that_lost_its_pointers(alone, root):
    late = (trainer := alone()).publish("m", "early", WEIGHTS)
    save(trainer, "m", "newer", WEIGHTS)
    shutil.rmtree(next(root.glob("*/newest")))
    late.save()
    assert alone().wait("m") == "newer"


def test_a_name_that_is_used_again_takes_its_new_place(trainer, alone):
    trainer.retire("m", "0")
    save(trainer, "m", 0, {"w": torch.zeros(4)})
    assert alone().wait("m", str(COUNT - 1)) == "0"


def test_damage_and_pruning_hide_no_other(trainer, alone, root):
    command(root, "prune", "--keep", 2, "--grace", 0)
    (commit,) = root.glob(f"*/versions/{COUNT - 1}-*/*.json")
    flip(commit, 20)
    assert alone().wait("m") == alone().wait("m", str(COUNT - 1)) == str(COUNT - 2)
