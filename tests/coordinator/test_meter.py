"""The coordinator's metrics."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.support.load import metrics_server
from tests.support.metrics import HOSTILE, scrape
from tests.support.rules import ADMIN, write_rules
from tests.support.waiting import eventually
from tests.support.web import get
from weightwire.coordinator.metrics import census, meter

HTTP = "127.0.0.1:0"
WEIGHTS = {"w": torch.ones(10)}


@pytest.fixture(autouse=True)
def _look_at_each_scrape(monkeypatch):
    monkeypatch.setattr(meter, "SHARED_SECONDS", 0)


@pytest.fixture
def coordinator():
    with ww.serve(http=HTTP, lease=8) as coordinator:
        coordinator.scrape = lambda: scrape(coordinator.http_address)
        yield coordinator


def test_it_tells_of_holders_versions_ranks_and_load(coordinator, connect):
    def figures():
        page = coordinator.scrape()
        names = ("holders", "versions", "incomplete_versions", "holder_load_max_ratio")
        return [page.by(f"coordinator_{name}", "model") for name in names]

    with metrics_server() as engine:
        trainer = connect(coordinator.address, load_metrics_url=engine.url)
        for version, variant in (("1", ""), ("1", "other"), ("2", "")):
            trainer.publish("a", version, WEIGHTS, variant=variant)
        (reader := connect(coordinator.address)).pull("a", "2")
        reader.publish("b", "1", WEIGHTS, rank=0, world_size=2, run="run")
        eventually(lambda: figures() == [{"a": 4, "b": 1}, {"a": 2}, {"b": 1}, {"a": 0.25}])
    ages = coordinator.scrape().by("coordinator_incomplete_age_seconds", "model")
    assert ages.keys() == {"b"}
    assert 0 < ages["b"] < 600
    reader.close()
    eventually(lambda: figures()[0] == {"a": 3})


def test_it_counts_calls_refusals_and_waits(connect, tmp_path):
    with ww.serve(http=HTTP, **write_rules(tmp_path)) as coordinator, ThreadPoolExecutor() as pool:
        page = lambda: scrape(coordinator.http_address, ADMIN)  # noqa: E731
        for token, model in (("wrong", "policy"), ("worker", "other"), ("worker", "other")):
            with pytest.raises(ww.Unauthorized):
                connect(coordinator.address, token=token).versions(model)
        worker = connect(coordinator.address, token="worker")
        worker.versions("policy")
        refused = {"UNAUTHENTICATED": 1, "PERMISSION_DENIED": 2}
        assert page().by("coordinator_refusals_total", "code") == refused
        assert page().by("coordinator_calls_total", "code") == refused | {"OK": 1}
        assert page().by("coordinator_call_duration_seconds_count", "method") == {"List": 4}

        waiting = pool.submit(worker.wait, "policy")
        eventually(lambda: page()("coordinator_pending_waits") >= 1)
        connect(coordinator.address, token="trainer").publish("policy", "1", WEIGHTS)
        assert waiting.result() == "1"
        eventually(lambda: page()("coordinator_pending_waits") == 0)
        assert page()("coordinator_wait_duration_seconds_count") >= 1

        assert page().by("coordinator_holders", "model") == {"policy": 1}
        assert b"policy" in get(coordinator.http_address, "/metrics", "worker").body
        assert b"policy" not in get(coordinator.http_address, "/metrics", "neighbour").body


def test_a_store_that_fails_or_hangs_is_shown_and_fails_no_scrape(
    coordinator, connect, monkeypatch
):
    assert coordinator.scrape()("coordinator_store_up") == 1
    with monkeypatch.context() as patch:
        patch.setattr(meter, "PATIENCE_SECONDS", 0.01)
        patch.setattr(coordinator._store, "get", lambda key: freed.wait(60))
        freed = threading.Event()
        assert coordinator.scrape()("coordinator_store_up") == 0
        freed.set()
    eventually(lambda: coordinator.scrape()("coordinator_store_up") == 1)

    coordinator._store.close()
    with pytest.raises(ww.Unavailable):
        connect(coordinator.address).pull("a", "1", timeout=0)
    page = coordinator.scrape()
    assert page("coordinator_store_up") == 0
    failed = page("coordinator_calls_total", code="UNAVAILABLE")
    assert page("coordinator_store_failures_total") == failed + 1 > 1


def test_series_do_not_grow_with_versions_or_peers_nor_without_end_with_models(
    coordinator, connect, monkeypatch
):
    def step(number):
        connect(coordinator.address, name=f"holder-{number}").publish("a", f"v{number}", WEIGHTS)
        connect(coordinator.address, name=f"reader-{number}").pull("a", f"v{number}")

    def series():
        return {each for each in coordinator.scrape().series if "load" not in each[0]}

    step(0)
    known = series()
    for number in range(1, 4):
        step(number)
    assert series() == known

    monkeypatch.setattr(census, "MAX_MODELS", 2)
    for model in "bcd":
        connect(coordinator.address).publish(model, "1", WEIGHTS)
    expected = {"a": 8, "b": 1, "(other)": 2}
    eventually(lambda: coordinator.scrape().by("coordinator_holders", "model") == expected)


def test_names_stay_text_and_stay_apart(coordinator, connect):
    names = [HOSTILE, "a\nb", "a\\nb", "x" * 500 + "1", "x" * 500 + "2"]
    for name in names:
        connect(coordinator.address).publish(name, HOSTILE, WEIGHTS)
    text = get(coordinator.http_address, "/metrics").body.decode()
    assert all(line.isprintable() for line in text.split("\n"))
    assert all(line.startswith(("# ", "weightwire_", "process_")) for line in text.splitlines())
    labels = coordinator.scrape().by("coordinator_versions", "model")
    assert list(labels.values()) == [1] * len(names)
    assert max(map(len, labels)) == census.MAX_LABEL_LENGTH
    assert r"""<script>alert(1)</script>"'\\n} 1\nFORGED\r\x1b[2J\x9b\u2028%s{0}é""" in labels
