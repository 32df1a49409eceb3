"""Loaders whose post-processing changes the weights. rigs/common/rig_quantization.py has them."""

import pytest

from tests.integrations.engines.support import servers
from tests.integrations.engines.support.sites import (
    CHECKPOINTS,
    PROCESSED,
    assert_refuses,
    assert_runs,
    load_lines,
    loads,
    offering,
    offers,
    refusal,
    sources,
    status,
    update,
)
from tests.support.waiting import eventually

PERMUTED = ("--quantization", "permuted")
ONLOAD = ("--quantization", "onload")


def forms(engine):
    return {load["form"] for load in loads(engine)}


def contents(engine):
    ranks = engine.probe_ranks("tensors")
    return [{path: digest for path, (_, digest) in tensors.items()} for (tensors,) in ranks]


@pytest.fixture(scope="module")
def checkpoint(site):
    return site.weights("permuted")


@pytest.fixture(scope="module")
def first(site, checkpoint):
    """It has two ranks, and stays at the checkpoint."""
    engine = offering(site.start(checkpoint, tp=2, flags=PERMUTED), processed=True)
    assert engine.tokens() == checkpoint.tokens
    return engine


@pytest.fixture(scope="module")
def second(site, checkpoint, first):
    engine = site.start(checkpoint, tp=2, flags=PERMUTED).ready()
    assert (forms(engine), sources(engine)) == ({PROCESSED}, {first.name})
    assert engine.tokens() == checkpoint.tokens
    assert contents(engine) == contents(first)
    return engine


def test_two_ranks_start_from_post_processed_tensors_and_are_updated(site, second):
    addresses = second.addresses()
    for hidden in ("column_order", "quant_method.scales.rows", "quant_method.signs.1"):
        assert any(path.endswith(hidden) for path in addresses[0])
    a, b = site.published("permuted"), site.published("permuted")
    for weights in (a, b, a):
        update(second, weights)
        assert_runs(second, weights)
        assert second.addresses() == addresses


def test_an_update_that_lacks_a_scale_is_refused(site, second):
    name, bad = "model.layers.1.self_attn.v_proj.weight_scale", site.weights("permuted")
    site.publish(bad, {other: t for other, t in bad.tensors.items() if other != name})
    assert_refuses(second, bad, name)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_fails_while_it_writes_and_a_retry_repairs_it(site, second, rank):
    addresses, trainer = second.addresses(), site.publish(new := site.weights("permuted"))
    second.probe(second.rank_pids()[rank], "fail_after", 3)
    report = refusal(second, new)
    assert (report.state, report.version) == ("torn", None)
    assert "the test's fault" in report.error
    # The other rank serves its checked shards of the new version, so the retry needs no trainer.
    assert offers(second) == [[] if each == rank else [""] for each in (0, 1)]
    trainer.release()

    second.resume()
    if site.kind == "vllm":
        assert second.post("/wake_up")[0] != 200
    report = status(second)
    assert report.state == "torn"
    assert "retry" in report.error
    if site.kind == "vllm":
        assert second.get("/is_paused")[1] == {"is_paused": True}
    else:
        assert [answer["paused"] for answer in report.ranks] == [True, True]

    update(second, new)
    assert_runs(second, new)
    assert second.addresses() == addresses
    offering(second, processed=True)


def test_another_layout_post_processes_for_itself(site, checkpoint, second):
    with site.publish(new := site.weights("permuted")):
        update(second, new)
    offering(second, processed=True)
    one = offering(site.start(checkpoint, at=new, flags=PERMUTED), processed=True)
    assert (forms(one), sources(one)) == ({CHECKPOINTS}, {second.name})
    assert_runs(one, new)
    assert "no replica of this layout" in load_lines(one)[0]

    other = site.start(checkpoint, at=new, flags=PERMUTED).ready()
    assert (forms(other), sources(other)) == ({PROCESSED}, {one.name})
    assert_runs(other, new)
    update(other, newer := site.published("permuted"))
    assert_runs(other, newer)


def test_the_source_of_post_processed_tensors_dies_in_mid_load(site):
    weights, how = site.weights("permuted"), {"env": {"WEIGHTWIRE_TRANSPORT": "tcp"}}
    source = offering(site.start(weights, flags=PERMUTED, **how), processed=True)
    source.probe(pid := source.rank_pids()[0], "die_while_sending")
    engine = site.start(weights, flags=PERMUTED).ready()
    eventually(lambda: pid not in source.processes())
    assert engine.tokens() == weights.tokens
    assert (forms(engine), sources(engine)) == ({CHECKPOINTS}, {"storage"})
    assert "post-processed tensors were passed over" in load_lines(engine)[0]
    update(engine, new := site.published("permuted"))
    assert_runs(engine, new)


@pytest.mark.parametrize("tp", [1, 2])
def test_quantizing_on_load(site, tp):
    """Each rank has scales of its own, so only the engine's own loader can say what is right."""
    weights, other = site.published("onload"), site.published("onload")
    stock = servers.start(site.kind, weights.folder, tp=tp, flags=ONLOAD)
    first = offering(site.start(weights, tp=tp, flags=ONLOAD), processed=True)
    weights.tokens, expected = stock.ready().tokens(), contents(stock)
    stock.kill()
    assert (first.tokens(), contents(first)) == (weights.tokens, expected)

    second = site.start(weights, tp=tp, flags=ONLOAD).ready()
    assert (forms(second), sources(second)) == ({PROCESSED}, {first.name})
    assert (second.tokens(), contents(second)) == (weights.tokens, expected)

    for engine in (first, second):
        addresses = engine.addresses()
        update(engine, other)
        assert engine.tokens() != weights.tokens
        update(engine, weights)
        assert_runs(engine, weights)
        assert (contents(engine), engine.addresses()) == (expected, addresses)
