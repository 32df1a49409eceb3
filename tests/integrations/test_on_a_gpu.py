"""The engines' shared core, FSDP2 and transformers with their tensors on a real GPU."""

import pytest
import torch
import torch.distributed as dist

import weightwire as ww
from tests.integrations.test_engine_rank import site_of  # noqa: F401  A fixture.
from tests.support import quirks
from tests.support.toy_engine import addresses

pytestmark = pytest.mark.gpu

# Even a plain load of these onto a GPU fails, or leaves weights unset or on the CPU.
ONLY_ON_A_CPU = {
    quirks.DerivedUnlessOnMeta,
    quirks.ClearsWhatItDerives,
    quirks.ReplacesItsParameter,
    quirks.GivesItsParameterOtherMemory,
}
MODELS = {
    name: kinds
    for name, every in quirks.MODELS.items()
    if (kinds := [kind for kind in every if kind not in {*ONLY_ON_A_CPU, quirks.NotesAFloat}])
}


@pytest.mark.parametrize("staging", ["cpu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_ranks_weights_equal_a_plain_load(site_of, monkeypatch, name, staging):  # noqa: F811
    monkeypatch.setenv("WEIGHTWIRE_STAGING_DEVICE", staging)
    site = site_of(*MODELS[name])
    versions = {"a": site.publish("a", 1), "b": site.publish("b", 2)}
    with torch.device("cuda"):
        first, second = site.start(), site.start()
        for rank in (first, second):
            assert rank.engine.device.type == "cuda"
            site.check(rank, site.checkpoint)
        assert second.outcome.form == site.kinds[0].second
        for rank, order in ((first, "aba"), (second, "b")):
            before = addresses(rank.engine.model)
            for version in order:
                if version == "b":
                    site.prefetch(rank, version)
                site.apply(rank, version)
                site.check(rank, versions[version])
                assert addresses(rank.engine.model) == before


def test_a_scale_that_a_graph_may_have_captured_is_not_changed_silently(site_of):  # noqa: F811
    site = site_of(quirks.NotesAFloat)
    site.publish("a", 1)
    with torch.device("cuda"), pytest.raises(ww.TransferFailed, match="captured graphs"):
        site.apply(site.start(), "a")


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("how", [{}, {"copy": True}, {"delta": True}], ids=str)
@pytest.mark.parametrize("family", ["llama-tied", "qwen3-moe"])
def test_fsdp2_steps_reach_a_replica(one_rank, connect, model, tmp_path, transport, family, how):
    pytest.importorskip("transformers")
    from torch.distributed.fsdp import fully_shard

    from tests.support import tiny_models
    from weightwire.integrations.transformers import materialize, shards

    folder, tokens = tiny_models.saved(family, tmp_path / "0"), tiny_models.TOKENS.cuda()
    sender, reader = connect(), connect(transport=transport)
    replica = materialize(tiny_models.on_meta(folder), "cuda")
    reader.load(folder, into=shards(replica))
    trainer = tiny_models.loaded(folder).cuda()
    for part in (*trainer.model.layers, trainer):
        fully_shard(part)
    for step in "012":
        expected = tiny_models.loaded(folder).cuda()
        if step != "0":
            trainer(tokens, labels=tokens, use_cache=False).loss.backward()
            torch.optim.SGD(trainer.parameters(), lr=0.1).step()
            expected.load_state_dict({n: t.full_tensor() for n, t in trainer.state_dict().items()})
            with sender.publish(model, step, shards(trainer), **how):
                reader.pull(model, step, into=shards(replica))
        torch.testing.assert_close(replica.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert torch.equal(replica(tokens).logits, expected(tokens).logits)
