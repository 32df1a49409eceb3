from contextlib import closing

import pytest

import weightwire as ww
from tests.support import fsdp_ranks
from tests.support.ranks import Job
from tests.support.tiny_models import assert_same, blank, generated, loaded, saved
from weightwire.integrations.transformers import shards

# A vocabulary of 1,001 is uneven everywhere. Five experts or two leave some of four ranks none.
CASES = [
    ("llama-tied", "fsdp"),
    ("five-experts", "fsdp"),
    ("two-experts", "fsdp"),
    ("qwen2", "hsdp"),
    ("llama-biased", "fsdp+tp"),
    ("qwen3-moe", "fsdp+tp"),
    ("qwen3-moe", "columns"),
    ("mixtral", "checkpointed"),
    pytest.param("qwen3", {"tp_size": 2, "fsdp_size": 2}, id="transformers-tp"),
    pytest.param("mixtral", {"ep_size": 2, "fsdp_size": 4}, id="transformers-ep"),
]


@pytest.fixture(scope="module")
def job(server):
    with closing(Job(server)) as ranks:
        yield ranks


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_trainer_syncs_a_whole_model(family, layout, job, tmp_path, connect, model):
    before, after = saved(family, tmp_path / "before"), str(tmp_path / "after")
    smallest = job.run(fsdp_ranks.train_and_publish, before, after, model, layout)
    assert 0 in smallest or not family.endswith("-experts")
    replica = blank(before)
    report = connect().pull(model, "v1", into=shards(replica), serve=False).report
    assert_same(replica, loaded(after))
    assert report.wire_bytes == sum(parameter.nbytes for parameter in replica.parameters())
    job.run(fsdp_ranks.release)


def test_copies_that_training_let_drift_are_refused_by_name(job, tmp_path, connect, model):
    before, after = saved("qwen3", tmp_path / "before"), str(tmp_path / "after")
    job.run(fsdp_ranks.train_and_publish, before, after, model, "drifting")
    with pytest.raises(ww.LayoutMismatch, match=r"k_norm\.weight.*different bytes"):
        connect().pull(model, "v1", into=shards(blank(before)))
    job.run(fsdp_ranks.release)


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_sharded_model_starts_cold_from_meta(family, layout, job, tmp_path):
    folder = saved(family, tmp_path)
    received = job.run(fsdp_ranks.cold_start, folder, layout)
    if layout == "fsdp":
        assert sum(received) == sum(parameter.nbytes for parameter in loaded(folder).parameters())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("five-experts", "hsdp"),
        ("llama-tied", "fsdp+tp"),
    ],
)
def test_a_whole_model_syncs_a_sharded_one(family, layout, job, tmp_path, connect, model):
    before, after = saved(family, tmp_path / "before"), saved(family, tmp_path / "after", seed=1)
    connect().publish(model, "v1", shards(generated(family, seed=1)))
    job.run(fsdp_ranks.pull, before, after, model, layout)


@pytest.mark.parametrize(
    ("family", "source", "destination", "given"),
    [
        ("five-experts", "fsdp", "fsdp+tp", "old views"),
        ("qwen3-moe", "hsdp", "columns", "views"),
        ("llama-tied", "fsdp+tp", "hsdp", "module"),
        ("two-experts", "hsdp", "fsdp", "module"),
    ],
)
def test_one_sharding_syncs_another(family, source, destination, given, job, tmp_path, model):
    before, after = saved(family, tmp_path / "before"), str(tmp_path / "after")
    job.run(fsdp_ranks.train_and_publish, before, after, model, source, given)
    job.run(fsdp_ranks.pull, before, after, model, destination, given)
    job.run(fsdp_ranks.release)
