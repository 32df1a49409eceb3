"""Sleep, and the other ways by which an engine's weights stop being those that it loaded.

On a CPU the engines keep their memory through any sleep, so the tests spoil it themselves.
"""

import os
import signal
import time
from contextlib import suppress

import pytest

import weightwire as ww
from tests.integrations.engines.support.sites import assert_runs, offering, offers, status, update
from weightwire.integrations import fleet


@pytest.fixture(scope="module")
def checkpoint(site):
    return site.weights("qwen3")


@pytest.fixture(scope="module")
def engine(site, checkpoint):
    engine = offering(site.start(checkpoint, tp=2))
    assert engine.tokens() == checkpoint.tokens
    return engine


@pytest.fixture
def old(site, engine):
    """The version that the engine runs, and that nobody else holds."""
    with site.publish(weights := site.weights("qwen3")):
        update(engine, weights)
    assert_runs(offering(engine), weights)
    assert_served(site, weights)
    return weights


def assert_served(site, weights):
    with site.client.pull(weights.model, weights.version, serve=False, timeout=20) as holding:
        assert all(holding.tensors[name].equal(t) for name, t in weights.tensors.items())


def assert_withdrawn(site, engine, weights):
    assert offers(engine) == [[], []]
    with pytest.raises(ww.WeightwireError):
        site.client.pull(weights.model, weights.version, serve=False, timeout=0)


def test_it_serves_no_peer_while_it_sleeps(site, engine, old):
    engine.sleep()
    try:
        assert status(engine).state == "asleep"
        assert_withdrawn(site, engine, old)
    finally:
        engine.wake()
    assert_runs(offering(engine), old)
    assert_served(site, old)


def test_an_update_during_sleep_is_written_on_waking(site, engine, old):
    addresses = engine.addresses()
    engine.sleep()
    try:
        with site.publish(new := site.weights("qwen3")):
            report = update(engine, new)
        assert report.state == "asleep"
        with pytest.raises(fleet.UpdateFailed):  # The version that is due outlasts this.
            fleet.update(engine.url, new.model, "misspelt", api_key=engine.api_key, timeout=0)
        assert [rank["due"] for rank in report.ranks] == [new.version] * 2
        assert_withdrawn(site, engine, old)
    finally:
        engine.wake()
    assert_runs(offering(engine), new)
    assert_served(site, new)
    assert engine.addresses() == addresses


def test_an_update_between_waking_the_weights_and_the_kv_cache(site, engine, old):
    if site.kind == "vllm":
        engine.require("/sleep?level=2")
        engine.probe_ranks("spoil")
        engine.require("/wake_up?tags=weights")
        assert_withdrawn(site, engine, old)
    else:
        engine.sleep()
        engine.require("/resume_memory_occupation", {"tags": ["weights"]})
    try:
        update(engine, new := site.published("qwen3"))
    finally:
        engine.wake()
    assert_runs(offering(engine), new)


@pytest.mark.only("vllm")
def test_an_update_during_a_sleep_that_discards_the_weights(site, engine, old):
    engine.require("/sleep?level=2")
    engine.probe_ranks("spoil")
    try:
        update(engine, new := site.published("qwen3"))
    finally:
        engine.wake()
    assert_runs(offering(engine), new)


@pytest.mark.only("vllm")
def test_reload_weights_brings_back_the_version_and_not_the_checkpoint(site, engine, old):
    site.publish(old)
    engine.require("/sleep?level=2")
    engine.probe_ranks("spoil")
    engine.require("/wake_up?tags=weights")
    try:
        report = status(engine)
        assert report.version is None
        assert "sleep has discarded" in report.error
        engine.require("/collective_rpc", {"method": "reload_weights"})
    finally:
        engine.require("/wake_up?tags=kv_cache")
    assert_runs(offering(engine), old)


@pytest.mark.only("sglang")
def test_releasing_only_the_kv_cache_withdraws_nothing(site, engine, old):
    engine.require("/release_memory_occupation", {"tags": ["kv_cache"]})
    try:
        assert_served(site, old)
    finally:
        engine.wake()
    assert_runs(engine, old)


def test_the_engines_own_update_withdraws_the_offers(site, engine, old):
    other = site.weights("qwen3")
    if site.kind == "vllm":
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(other.folder)}}
        engine.require("/collective_rpc", call)
        engine.require("/reset_prefix_cache")
    else:
        engine.require("/update_weights_from_disk", {"model_path": str(other.folder)})
    assert engine.tokens() == other.tokens
    assert_withdrawn(site, engine, old)
    report = status(engine)
    assert report.version is None
    assert "other than weightwire" in report.error
    update(engine, new := site.published("qwen3"))
    assert_runs(offering(engine), new)


def test_it_withdraws_when_it_is_stopped(site, engine, old):
    """It must come last. The holders of an engine that is killed count until their lease ends."""
    for pid in (ranks := engine.rank_pids()):  # Slow ranks lose any race against being killed.
        os.kill(pid, signal.SIGSTOP)
    engine.process.terminate()
    time.sleep(1)
    for pid in ranks:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    engine.stop()
    versions = site.client.versions(old.model)
    assert not any(each.holders for each in versions if each.version == old.version)
