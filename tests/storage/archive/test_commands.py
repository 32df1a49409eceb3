import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import weightwire as ww
from tests.conftest import NOBODY
from tests.support.archives import command, file_of, flip, history, listed, names, save, save_all
from tests.support.commands import assert_one_sentence, run
from tests.support.layouts import assert_same_bytes, noise
from tests.support.steps import BLOCK, assert_exact, assert_was_delta, cut
from weightwire.storage.archive import writing

STEPS = history({"w": noise((40, 100), torch.bfloat16), "b": noise((100,))}, 8)


@pytest.fixture
def filled(alone, root, monkeypatch):
    """Versions 0, 3 and 6 are whole."""
    monkeypatch.setattr(writing, "MAX_CHAIN", 2)
    save_all([alone(), alone()], "m", STEPS)
    return root


def test_list_and_retire_as_a_user_runs_them(filled, alone):
    save(alone(), "\x1b[2Jother", "x", STEPS[0])
    table = run("archive", "list", WEIGHTWIRE_ARCHIVE=str(filled)).stdout.splitlines()
    assert table[0].split() == ["MODEL", "VERSION", "PUBLISHED", "RANKS", "SIZE", "STORED", "FORM"]
    assert "\x1b" not in table[1]
    assert [line.partition("  whole")[1] or line[-10:] for line in table[2:4]] == [
        "  whole",
        "delta of 0",
    ]
    assert (
        "archive alone" in run("retire", "m", "7", "--archive", filled, "--server", NOBODY).stdout
    )
    assert names(alone(), "m") == list("0123456")
    assert_one_sentence(run("archive", "list"), "WEIGHTWIRE_ARCHIVE")
    with pytest.raises(ww.NotFound, match="no model 'M'"):
        listed(filled, "M")


@pytest.mark.parametrize(("keep", "left"), [(1, "67"), (2, "67"), (3, "34567"), (9, "01234567")])
def test_prune_keeps_the_last_and_their_bases(filled, alone, keep, left):
    strays = [filled / "notes.txt", next(filled.iterdir()) / "data" / "mine" / "notes.txt"]
    for stray in strays:
        stray.parent.mkdir(exist_ok=True)
        stray.write_text("mine")
    before = sorted(filled.rglob("*"))
    planned = command(filled, "prune", "--keep", keep, "--dry-run")
    assert sorted(filled.rglob("*")) == before
    assert command(filled, "prune", "m", "--keep", keep) == planned | {"dry_run": False}
    assert "".join(names(alone(), "m")) == left
    assert len(list(filled.glob("*/data/*-*"))) == len(left)
    for version in left:
        assert_same_bytes(alone().pull("m", version).tensors, STEPS[int(version)])
    command(filled, "prune", "--keep", 0, "--grace", 0)
    assert {path for path in filled.rglob("*") if path.is_file()} == set(strays)


def test_a_version_that_has_only_a_variant_pushes_out_no_other(filled, alone):
    for version in (0, 7, 8, 9):
        save(alone(), "m", version, STEPS[0], variant="v")
    command(filled, "prune", "--keep", 1)
    left = [each["version"] + each["variant"] for each in listed(filled)]
    assert left == ["6", "7", "7v", "9v"]


@pytest.mark.parametrize(
    ("version", "suffix", "failed"), [(3, ".safetensors", 3), (4, ".delta", 2), (6, ".delta", 1)]
)
def test_verify_finds_every_version_that_is_affected(filled, version, suffix, failed):
    assert [each["fault"] for each in command(filled, "verify")["versions"]] == [None] * 8
    flip(file_of(filled, version, suffix), -1)
    with pytest.raises(ww.InvalidInput, match=f"{failed} of its versions cannot be read"):
        command(filled, "verify", "m")
    assert command(filled, "verify", "m", "2")["faults"] == []


def test_a_damaged_commit_hides_no_other_and_stops_prune(filled, alone):
    (commit,) = filled.glob("*/versions/7-*/*.json")
    commit.write_text(commit.read_text().replace('"nbytes": 8400', '"nbytes": 8401'))
    assert names(alone(), "m") == list("0123456")
    for refused in (lambda: alone().pull("m", "7"), lambda: command(filled, "prune", "--keep", 1)):
        with pytest.raises(ww.InvalidInput, match="fails its checksum"):
            refused()
    commit.write_text(json.dumps({"format": 2}))
    with pytest.raises(ww.InvalidInput, match=r"format 2.*upgrade"):
        alone().wait("m")
    alone().retire("m", "7")
    assert command(filled, "verify")["faults"] == []


def test_export_in_several_files_with_another_checkpoints_config(filled, alone, tmp_path):
    (base := tmp_path / "base").mkdir()
    for name in ("config.json", "tokenizer.json", "README.md", "model.safetensors"):
        (base / name).write_text('{"a": 1}')
    arguments = ["export", "m", "5", "--to", out := tmp_path / "out", "--files-from", base]
    out.mkdir()
    (out / "README.md").write_text("mine")
    assert len(command(filled, *arguments, "--file-size", "1kB")["files"]) == 3
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert_same_bytes({n: load_file(out / f)[n] for n, f in index["weight_map"].items()}, STEPS[5])
    assert (out / "tokenizer.json").read_text() == (out / "config.json").read_text() == '{"a": 1}'
    assert (out / "README.md").read_text() == "mine"
    assert not (out / "model.safetensors").exists()
    with pytest.raises(ww.Conflict, match="already there"):
        command(filled, *arguments)


def test_export_takes_the_config_from_the_metadata_and_leaves_a_tied_head_out(
    alone, root, tmp_path
):
    config = {"tie_word_embeddings": True, "dtype": "float32"}
    tensors = dict.fromkeys(["embed.weight", "lm_head.weight", "alias"], STEPS[0]["w"])
    save(alone(), "m", 0, tensors, metadata={"config": config})
    command(root, "export", "m", "0", "--to", out := tmp_path / "out")
    assert json.loads((out / "config.json").read_text()) == config | {"dtype": "bfloat16"}
    del tensors["lm_head.weight"]
    assert_same_bytes(load_file(out / "model.safetensors"), tensors)


def test_an_export_that_fails_leaves_nothing(filled, tmp_path):
    flip(file_of(filled, 3, ".safetensors"), -1)
    with pytest.raises(ww.Unavailable, match="damaged"):
        command(filled, "export", "m", "5", "--to", tmp_path / "out", "--file-size", "1kB")
    assert not list(tmp_path.glob("out/*"))


def fixture_steps():
    """From arithmetic alone, so that they never change."""
    numbers = torch.arange(40 * 30).view(40, 30)
    first = {
        "bf16": (numbers * 37).to(torch.int16).view(torch.bfloat16),
        "fp32": (numbers * 1_000_003).to(torch.int32).view(torch.float32),
        "dense": numbers.to(torch.uint8)[:4].clone(),
    }
    steps = [first]
    for number in (1, 2):
        steps.append(step := {name: tensor.clone() for name, tensor in steps[-1].items()})
        step["bf16"].view(torch.int16)[number::19, ::13] -= 300 * number
        step["fp32"].view(torch.int32)[::20, number] += 70_000
        step["dense"] += number == 1
    return steps


def two_blocks(step):
    tensor = torch.zeros(BLOCK + 100, dtype=torch.uint8)
    tensor[::50_000], tensor[-3] = step, 2 * step
    return {"w": tensor}


def test_the_archive_of_format_1_still_opens(alone, root):
    """Never write it again: it stands for those that users have."""
    shutil.copytree(Path(__file__).parent / "format-1", root)
    steps, reader = fixture_steps(), alone()
    assert [(v.version, v.metadata) for v in reader.versions("org/Policy")] == [
        (f"step {number}", {"step": number}) for number in range(3)
    ]
    assert [each["whole"] for each in listed(root, "org/Policy")] == [True, False, False]
    assert command(root, "verify")["faults"] == []
    into = cut(steps[2], 1, 2, 1)
    for number, step in enumerate(steps):
        assert_same_bytes(alone().pull("org/Policy", f"step {number}").tensors, step)
        report = reader.pull("org/Policy", f"step {number}", into).report
        assert_exact(into, step)
    assert_was_delta(report, 0.1)
    assert_same_bytes(reader.pull("on a device", "2", variant="v").tensors, two_blocks(2))
