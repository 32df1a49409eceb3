"""An engine that is not set up for what is asked says so, and one without the flag is let be."""

import pytest

from tests.integrations.engines.support import servers
from tests.integrations.engines.support.sites import assert_refuses, refusal, status

# All that an engine's process may import of ours, unless it is given the flag.
LIGHT = {
    f"weightwire{name}"
    for name in (
        *("", ".errors", ".integrations", ".integrations.hooks"),
        *(".integrations.sglang", ".integrations.vllm", ".integrations.vllm.loader"),
    )
}
GONE = {
    "vllm": "vllm.model_executor.model_loader.base_loader:BaseModelLoader.reload_model",
    "sglang": "sglang.srt.managers.scheduler:Scheduler.record_weight_version_change",
}
TESTED = {"vllm": "vllm==0.35.0", "sglang": "sglang==1.0.1"}


@pytest.fixture(scope="module")
def weights(site):
    return site.published("llama")


def test_without_the_flag_nothing_is_imported_logged_or_updated(site, weights):
    engine = site.start(weights, load_format=None, transfer=False, tp=2).ready()
    assert engine.tokens() == weights.tokens
    for pid in (engine.process.pid, *engine.rank_pids()):
        modules = engine.probe(pid, "modules")
        assert f"weightwire.integrations.{site.kind}" in modules
        assert {name for name in modules if name.startswith("weightwire")} <= LIGHT
        assert "grpc" not in modules or site.kind == "vllm"  # Its own tracing imports that.
    assert "weightwire" not in engine.log.replace(str(servers.ROOT), "").lower()

    assert "--load-format weightwire" in refusal(engine, weights).error
    assert engine.tokens() == weights.tokens
    if site.kind == "vllm":  # No rank has an error waiting to be taken for its next answer.
        engine.require("/collective_rpc", {"method": "get_supported_tasks"})


def test_a_release_whose_hooks_have_moved_is_told_the_one_that_was_tested(site, weights):
    log = site.start(weights, env={"RIG_WITHOUT": GONE[site.kind]}).failure()
    assert f"there is no {GONE[site.kind].replace(':', '.')}: install {TESTED[site.kind]}" in log


def test_a_bad_extra_config_ends_the_start(site, weights):
    log = site.start(weights, flags=["--model-loader-extra-config", '{"version": "7"}']).failure()
    assert '"model" and "version" together' in log


@pytest.mark.only("vllm")
def test_vllm_without_the_transfer_config(site, weights):
    engine = site.start(weights, transfer=False).ready()
    assert_refuses(engine, weights, "--weight-transfer-config")


@pytest.mark.only("vllm")
def test_vllm_without_its_development_routes(site, weights):
    engine = site.start(weights, env={"VLLM_SERVER_DEV_MODE": None}).ready()
    assert "VLLM_SERVER_DEV_MODE=1" in refusal(engine, weights).error
    assert status(engine).version is None
    assert engine.tokens() == weights.tokens


@pytest.mark.only("vllm")
def test_vllm_with_the_transfer_config_but_not_the_flag(site, weights):
    assert "needs --load-format weightwire" in site.start(weights, load_format=None).failure()
