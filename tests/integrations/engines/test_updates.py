"""Live updates of one running engine, which all these tests share. Its prefix cache is on."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations.engines.support import models
from tests.integrations.engines.support.sites import (
    assert_refuses,
    assert_runs,
    loads,
    offering,
    refusal,
    sources,
    status,
    update,
)
from tests.integrations.engines.support.trainers import doomed, fsdp_trainer
from tests.support.waiting import eventually
from weightwire.integrations import fleet
from weightwire.integrations.fleet.dialects import dialect_at
from weightwire.integrations.fleet.link import Link

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def checkpoint(site):
    return site.weights("llama")


@pytest.fixture(scope="module")
def engine(site, checkpoint):
    engine = site.start(checkpoint).ready()
    assert engine.tokens() == checkpoint.tokens
    return engine


@pytest.mark.quick
def test_an_fsdp2_trainer_takes_it_to_a_b_by_a_delta_and_a_and_then_it_passes_a_on(
    site, checkpoint, engine, tmp_path
):
    addresses = engine.addresses()
    assert len(addresses[0]) > 10
    with fsdp_trainer(site, checkpoint, tmp_path) as step:
        a, b = step("a"), step("b", share=0.05)
        for weights in (a, b, a):
            report = update(engine, weights)
            assert (report.state, report.version) == ("serving", weights.version)
            assert sources(engine) == {"fsdp"}
            (load,) = loads(engine)
            assert (0 < load["wire_bytes"] < 0.1 * weights.nbytes) == (weights is b)
            assert_runs(engine, weights)
            assert engine.tokens() == weights.tokens, "from the prefix cache"
            assert engine.addresses() == addresses
    offering(engine)
    late = site.start(checkpoint, at=a, **site.as_modelexpress()).ready()
    assert sources(late) == {engine.name}
    assert_runs(late, a)

    new = site.published("llama")
    reports = fleet.update([engine.url, late.url], new.model, new.version, api_key=late.api_key)
    assert [(each.url, each.version) for each in reports] == [
        (each.url, new.version) for each in (engine, late)
    ]
    assert_runs(engine, new)
    assert_runs(late, new)


@pytest.mark.parametrize("abort", [False, True], ids=["goes on", "aborted"])
def test_a_request_in_flight(site, engine, abort):
    old, new, prompt, count = site.published("llama"), site.published("llama"), [5, 17, 42], 240
    update(engine, old)
    undisturbed = list(engine.stream(prompt, count))
    assert undisturbed[: models.NEW_TOKENS] == old.tokens[0]
    engine.probe_ranks("slow_down", 0.25)
    try:
        tokens = [next(stream := engine.stream(prompt, count))]
        update(engine, new, abort=abort)
    finally:
        engine.probe_ranks("slow_down", 0)
    tokens += stream
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tokens, undisturbed))  # noqa: B905
    turn = len(list(same))
    if abort:
        assert turn == len(tokens) < count
    else:
        assert 0 < turn < len(tokens) == count
        # Equal only if the request's KV cache was made again, by the new weights.
        (expected,) = models.greedy_tokens(new.folder, [prompt + tokens[:turn]])
        assert tokens[turn : turn + len(expected)] == expected
    assert_runs(engine, new)


def test_an_engine_that_somebody_has_paused_stays_paused(site, engine):
    new = site.published("llama")
    engine.pause()
    try:
        assert update(engine, new).state == "paused"
    finally:
        engine.resume()
    assert_runs(engine, new)


def test_a_version_in_bfloat16_is_cast(site, engine):
    new = site.weights("onload")  # The fixture's name for a Llama in bfloat16.
    site.publish(new)
    update(engine, new)
    assert_runs(engine, new)


def test_frozen_tensors_are_those_of_the_checkpoint(site, checkpoint, engine):
    def partial():
        weights = site.weights("llama")
        trained = {name: t for name, t in weights.tensors.items() if ".layers.0." not in name}
        file = weights.folder / "model.safetensors"
        save_file(checkpoint.tensors | {n: t.clone() for n, t in trained.items()}, file)
        site.publish(weights, trained, metadata={"frozen": ["model.layers.0.*"]})
        return site.saved(weights.model, weights.version, weights.folder), trained

    update(engine, site.published("llama"))  # It then has other tensors in their place.
    first, _ = partial()
    update(engine, first)
    assert_runs(engine, first)
    second, trained = partial()
    update(engine, second)
    assert_runs(engine, second)
    assert loads(engine)[0]["wire_bytes"] == sum(tensor.nbytes for tensor in trained.values())
    assert_runs(site.start(checkpoint, at=second).ready(), second)


@pytest.mark.only("vllm")
def test_vllms_own_routes_need_no_prefetch(site, engine):
    new = site.published("llama")
    engine.require("/init_weight_transfer_engine", {"init_info": {}})
    engine.require("/pause?mode=keep&clear_cache=true")
    engine.require("/start_weight_update")
    engine.require("/update_weights", {"update_info": {"model": new.model, "version": new.version}})
    engine.require("/finish_weight_update", {"weight_version": new.version})
    engine.require("/resume")
    assert_runs(engine, new)


@pytest.mark.only("vllm")
@pytest.mark.parametrize("fault", ["incomplete", "malformed"])
def test_after_a_refusal_on_vllms_own_routes_the_old_version_serves(site, engine, fault):
    update(engine, old := site.published("llama"))
    site.publish(bad := site.weights("llama"), _without_k_proj(bad.tensors))
    info = {"model": bad.model, "version": bad.version} if fault == "incomplete" else {"names": []}
    engine.pause()
    try:
        engine.require("/start_weight_update")
        code, answer = engine.post("/update_weights", {"update_info": info})
    finally:
        engine.resume()
    assert code != 200
    assert (K_PROJ if fault == "incomplete" else "update_info") in str(answer)
    assert_runs(engine, old)
    update(engine, new := site.published("llama"))
    assert_runs(engine, new)


def _without_k_proj(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != K_PROJ}


@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        pytest.param(_without_k_proj, K_PROJ, id="no k_proj", marks=pytest.mark.quick),
        pytest.param(
            lambda tensors: {f"_orig_mod.{name}": t for name, t in tensors.items()},
            "_orig_mod.",
            id="compiled names",
        ),
        pytest.param(lambda t: t | {K_PROJ: t[K_PROJ].repeat(2, 1)}, K_PROJ, id="too large"),
        pytest.param(lambda t: t | {K_PROJ: t[K_PROJ][:32]}, K_PROJ, id="too small"),
        pytest.param(lambda t: t | {K_PROJ: t[K_PROJ].to(torch.int8)}, K_PROJ, id="integers"),
    ],
)
def test_a_version_that_does_not_fill_the_model_is_refused(site, engine, spoil, word):
    update(engine, old := site.published("llama"))
    site.publish(bad := site.weights("llama"), spoil(bad.tensors))
    assert_refuses(engine, bad, word)
    assert_runs(offering(engine), old)


def test_a_cold_start_at_an_incomplete_version_fails(site, checkpoint):
    site.publish(bad := site.weights("llama"), _without_k_proj(bad.tensors))
    assert f"The model needs {K_PROJ!r}" in site.start(checkpoint, at=bad).failure()


def test_a_version_that_nobody_has_is_refused(checkpoint, engine):
    assert_refuses(engine, replace(checkpoint, version="unheard-of"), "unheard-of", timeout=1)


def test_the_trainer_dies_in_mid_update_and_a_retry_succeeds(site, engine):
    update(engine, old := site.published("llama"))
    new = site.weights("llama")
    with doomed(site) as trainer:
        trainer.call("publish", new.model, new.version, str(new.folder))
        report = refusal(engine, new, timeout=3)
        assert eventually(trainer.process.poll) == -signal.SIGKILL
    assert (report.state, report.version) == ("serving", old.version)
    assert_runs(engine, old)
    site.publish(new)
    update(engine, new)
    assert_runs(engine, new)


def test_an_engine_that_is_gone_does_not_hold_up_the_others(site, engine):
    new, urls = site.published("llama"), ["http://127.0.0.1:9", engine.url]
    with pytest.raises(fleet.UpdateFailed, match="1 of 2 engines") as failure:
        fleet.update(urls, new.model, new.version, api_key=engine.api_key)
    assert [report.state for report in failure.value.reports] == ["unreachable", "serving"]
    assert_runs(engine, new)


@pytest.mark.only("sglang")
@pytest.mark.parametrize("key", [None, "wrong"])
def test_sglang_wants_its_admin_key(site, engine, key):
    before = status(engine).version
    assert "--admin-api-key" in refusal(engine, site.published("llama"), api_key=key).error
    assert status(engine).version == before


def test_callers_take_turns(site, engine):
    versions = [site.published("llama") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda weights: update(engine, weights), versions))
    assert [report.version for report in reports] == [each.version for each in versions]
    assert_runs(engine, next(each for each in versions if each.version == status(engine).version))


def test_a_retry_resumes_what_a_dead_caller_has_paused(site, engine):
    new, dead = site.published("llama"), dialect_at(Link(engine.url, engine.api_key, 60))
    names = {"model": new.model, "version": new.version}
    dead.require("prefetch", **names)
    dead.require("pause", **names, is_serving=True)
    dead.pause(aborts=False)
    update(engine, new)
    assert_runs(engine, new)


@pytest.mark.only("vllm")
def test_vllms_own_routes_refuse_to_write_under_running_requests(site, engine):
    update(engine, old := site.published("llama"))
    code, answer = engine.post("/start_weight_update")
    assert code != 200
    assert "/pause" in str(answer)
    assert_runs(engine, old)


@pytest.mark.only("sglang")
def test_frozen_tensors_come_back_after_sglang_has_scrambled_them(site, checkpoint, engine):
    norm = "model.norm.weight"
    site.publish(
        checkpoint,
        {n: t for n, t in checkpoint.tensors.items() if n != norm},
        metadata={"frozen": [norm]},
    )
    update(engine, checkpoint)
    assert engine.post("/update_weights_from_disk", {"model_path": "/nowhere"})[0] != 200
    assert_runs(engine, checkpoint)
    engine.require("/weights_checker", {"action": "reset_tensors"})
    assert status(engine).version is None
    update(engine, checkpoint)
    assert_runs(engine, checkpoint)


@pytest.mark.only("sglang")
def test_sglang_with_several_tokenizer_workers_and_replicas(site, checkpoint):
    engine = site.start(checkpoint, dp=2, flags=["--tokenizer-worker-num", 2]).ready()
    assert len(update(engine, new := site.published("llama")).ranks) == 2
    assert engine.tokens(replica=0) == engine.tokens(replica=1) == new.tokens
