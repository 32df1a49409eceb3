"""Just past the manual's limits. Those of ports, requests and stores are tested beside them."""

import pytest
import torch

import weightwire as ww
from tests.support.files import read_files, write_files
from tests.support.layouts import assert_same_bytes
from weightwire.coordinator.directory import checks
from weightwire.layout import manifest
from weightwire.storage.names import MAX_FILES, Choice, catalog_of_files
from weightwire.transfer.discovery import following
from weightwire.transfer.serving import session

WEIGHTS = {"w": torch.arange(4.0)}
NAME = "é" * 2048


def test_what_is_at_its_limit_is_accepted(connect):
    tensors, metadata = {"w": torch.ones([1] * 16)}, {"k": "x" * (65_536 - len('{"k": ""}'))}
    connect().publish(NAME, NAME, tensors, variant=NAME, metadata=metadata)
    assert_same_bytes(connect().pull(NAME, NAME, variant=NAME).tensors, tensors)
    assert connect().describe(NAME, NAME, variant=NAME).metadata == metadata
    connect().publish(NAME, "1", WEIGHTS, rank=16_383, world_size=16_384, run=NAME)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({field: NAME + "x"}, f"{field} is 4,097 bytes long: the limit is 4,096")
            for field in ("model", "version", "variant", "run")
        ),
        ({"metadata": {"k": "x" * 65_528}}, "65,537 bytes as JSON: the limit is 65,536"),
        ({"world_size": 16_385}, "from 1 to 16,384"),
        ({"tensors": {"w": torch.ones([1] * 17)}}, "16 dimensions, not 17: reshape"),
        ({"tensors": {"w": torch.ones(1).expand(2**42 + 1)}}, "16 TiB .*: publish them as several"),
    ],
    ids=range(8),
)
def test_one_more_is_refused_with_its_limit(connect, model, changes, message):
    with pytest.raises(ww.InvalidInput, match=message):
        connect().publish(**{"model": model, "version": "1", "tensors": WEIGHTS} | changes)


@pytest.mark.parametrize("verb", ["publish", "pull"])
def test_too_many_shards_are_refused_before_any_is_looked_at(connect, model, monkeypatch, verb):
    monkeypatch.setattr(manifest, "MAX_SHARDS", 2)

    monkeypatch.delattr("weightwire.memory.tensors._looks")
    with pytest.raises(ww.InvalidInput, match="2 shards, not 3: publish them as several"):
        getattr(connect(), verb)(model, "1", dict.fromkeys("abc", torch.ones(1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"timeout": 30 * 86_400 + 1}, "30 days"),
        ({"topology_levels": [f"l{n}" for n in range(33)]}, "up to 32 different names"),
    ],
)
def test_a_setting_past_its_limit(settings, message):
    with pytest.raises(ww.InvalidInput, match=message):
        ww.connect(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\nb\nc\nd\ne", "up to 4"), ("x" * 8193, "8 KiB"), ("#" * 2**20 + "\nx", "1 MiB")],
    ids=range(3),
)
def test_a_token_file_past_its_limits(tmp_path, text, message):
    (path := tmp_path / "tokens").write_text(text)
    with pytest.raises(ww.InvalidInput, match=message):
        ww.connect(token_file=path)


def test_too_many_files():
    catalog = catalog_of_files((str(number), 1) for number in range(MAX_FILES + 1))
    with pytest.raises(ww.InvalidInput, match=r"50,001 files, and the limit is 50,000: .*include"):
        Choice().of(catalog, "It")


def test_a_file_name_that_is_too_long(connect, model, tmp_path):
    longest = "/".join(["x" * 255] * 12)
    folder = write_files(tmp_path / "a", {longest: b"1"})
    connect().publish(model, "1", folder)
    assert read_files(connect().pull(model, "1", tmp_path / "b").path) == {longest: b"1"}
    with pytest.raises(ww.InvalidInput, match="a name has under 3,072 bytes"):
        connect().publish(model, "2", write_files(tmp_path / "c", {f"y/{longest[1:]}": b"1"}))


def test_an_index_that_is_too_large_is_not_read(connect, tmp_path):
    with (tmp_path / "model.safetensors.index.json").open("wb") as index:
        index.truncate((256 << 20) + 1)
    with pytest.raises(ww.InvalidInput, match="over 256 MiB"):
        connect().load(tmp_path)


def test_many_holdings_take_no_more_room_in_a_heartbeat(connect, model, monkeypatch):
    monkeypatch.setattr(checks, "MAX_FOLLOWER_BYTES", 300)
    monkeypatch.setattr(following, "_MAX_FINISHED", 2)
    trainer, worker = connect(), connect()
    holdings = [trainer.publish(model, str(version), WEIGHTS) for version in range(24)]
    for holding in holdings:
        assert_same_bytes(worker.pull(model, holding.version).tensors, WEIGHTS)
    holdings[-2].wait_for_readers(1)
    with pytest.raises(ww.Unavailable, match="read by 0 of 1"):  # It is not among the last two.
        holdings[-3].wait_for_readers(1, timeout=0)


def test_a_connection_with_no_room_to_idle_is_dialled_again(connect, model, monkeypatch):
    monkeypatch.setattr(session, "_MAX_IDLE_CONNECTIONS", 0)
    trainer, worker = connect(), connect(transport="tcp")
    for version in "12":
        trainer.publish(model, version, WEIGHTS)
        holding = worker.pull(model, version)
        assert_same_bytes(holding.tensors, WEIGHTS)
        assert not holding.report.fallbacks
