"""Replicas whose ranks split the model in different ways."""

import pytest

from tests.integrations.engines.support.sites import (
    CHECKPOINTS,
    assert_refuses,
    assert_runs,
    loads,
    offering,
    sources,
    status,
    update,
)

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def assert_halves(engine, weights, *, whole_on_each=("norm", "mlp.gate.")):
    """Each of two ranks has received half of the model, and what no engine splits."""
    tensors = weights.tensors.items()
    shared = sum(t.nbytes for name, t in tensors if any(word in name for word in whole_on_each))
    received = [load["wire_bytes"] for load in loads(engine)]
    assert sum(received) == weights.nbytes + shared
    assert len(received) == 2
    assert max(received) < 0.52 * weights.nbytes  # Only the last rank's vocabulary is padded.


def lacking(site, family, name):
    weights = site.weights(family)
    del (tensors := weights.tensors)[name]
    site.publish(weights, tensors)
    return weights


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.quick), "qwen3-moe"])
def test_from_one_rank_to_two_and_back(site, family):
    weights = site.weights(family)
    one = offering(site.start(weights))
    assert sources(one) == {"storage"}
    assert one.tokens() == weights.tokens

    two = offering(site.start(weights, tp=2))
    assert sources(two) == {one.name}
    assert {load["form"] for load in loads(two)} == {CHECKPOINTS}
    assert_halves(two, weights)
    assert two.tokens() == weights.tokens

    one.kill()
    back = site.start(weights).ready()
    assert sources(back) == {two.name}
    assert loads(back)[0]["wire_bytes"] == weights.nbytes
    assert back.tokens() == weights.tokens

    addresses = two.addresses()
    update(two, new := site.published(family))
    assert_runs(two, new)
    assert_halves(two, new)
    assert two.addresses() == addresses
    if family == "qwen3-moe":
        assert_refuses(back, lacking(site, family, EXPERT), EXPERT)


def test_expert_parallelism(site):
    weights = site.weights("qwen3-moe")
    site.client.load(weights.folder)
    engine = site.start(weights, tp=2, ep=True).ready()
    assert sources(engine) == {"trainer"}
    assert_halves(engine, weights)
    assert engine.tokens() == weights.tokens
    for expert in "03":  # Each is missed by one rank alone.
        name = EXPERT.replace("3", expert)
        assert_refuses(engine, lacking(site, "qwen3-moe", name), name)
    update(engine, new := site.published("qwen3-moe"))
    assert_runs(engine, new)


def test_pipeline_parallelism(site):
    weights = site.weights("llama")
    site.client.load(weights.folder)
    engine = site.start(weights, pp=2).ready()
    assert engine.tokens() == weights.tokens
    assert sources(engine) == {"trainer"}
    new = site.published("llama")
    if site.kind == "sglang":
        assert_refuses(engine, new, "--pp-size")
        return
    assert_halves(engine, weights, whole_on_each=())
    name = "model.layers.0.self_attn.k_proj.weight"  # The last stage does not miss it.
    assert_refuses(engine, lacking(site, "llama", name), name)
    update(engine, new)
    assert_runs(engine, new)


def test_pipeline_stages_start_at_a_version(site):
    weights, new = site.weights("llama"), site.published("llama")
    assert site.start(weights, at=new, pp=2).ready().tokens() == new.tokens


def test_data_parallelism(site):
    weights = site.weights("llama")
    engine = site.start(weights, dp=2).ready()
    assert [engine.tokens(replica=replica) for replica in (0, 1)] == [weights.tokens] * 2
    assert_refuses(engine, lacking(site, "llama", "lm_head.weight"), "lm_head.weight")
    update(engine, new := site.published("llama"))
    assert [rank["version"] for rank in status(engine).ranks] == [new.version] * 2
    assert_runs(engine, new)
    assert [engine.tokens(replica=replica) for replica in (0, 1)] == [new.tokens] * 2
