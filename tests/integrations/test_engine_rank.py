"""A rank's weights always equal those of a plain load, however they came."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.support import quirks
from tests.support.quirks import PEER, SHARDS, Fused, Plain, Repacks
from tests.support.toy_engine import (
    Group,
    ToyEngine,
    addresses,
    plainly_loaded,
    unlike,
    weights_for,
)
from tests.support.waiting import eventually
from weightwire.errors import Conflict, TransferFailed, WeightwireError
from weightwire.integrations.engine.control import Control
from weightwire.integrations.engine.identity import variant_of
from weightwire.integrations.engine.options import Options
from weightwire.integrations.engine.rank import Rank
from weightwire.integrations.engine.weights import Weights
from weightwire.integrations.fleet.messages import PROTOCOL

BOTH_PATHS = pytest.mark.parametrize("kind", [Fused, Repacks])  # Copied, and post-processed again.


class Site:
    """A checkpoint, a trainer and any number of replicas."""

    def __init__(self, kinds, folder, trainer, model, stack):
        self.kinds, self.folder, self.trainer, self.model = kinds, folder, trainer, model
        self.checkpoint, self._stack = weights_for(kinds, 0), stack
        save_file(self.checkpoint, folder / "model.safetensors")

    def rank(self, version="", *place):
        options = Options(version and self.model, version, str(self.folder))
        rank = Rank(ToyEngine(self.kinds, self.folder, *place), options, {})
        self._stack.callback(rank.close)
        return rank

    def start(self, version="", *place):
        (rank := self.rank(version, *place)).start()
        rank.ready(with_code=False)
        return settled(rank)

    def start_group(self, size):
        group = Group(size)
        return at_once(lambda number: self.start("", number, group), range(size))

    def publish(self, version, seed, change=lambda weights: weights, **metadata):
        weights = change(weights_for(self.kinds, seed))
        self.holding = self.trainer.publish(self.model, version, weights, metadata=metadata)
        return weights

    def publish_again(self, version, seed):
        self.holding.release(timeout=0)
        self.trainer.retire(self.model, version)
        return self.publish(version, seed)

    def apply(self, rank, version):
        rank.apply(self.model, version)
        settled(rank)

    def ask(self, rank, step, version):
        request = {"protocol": PROTOCOL, "step": step, "model": self.model, "version": version}
        return Control(rank).answer(request)

    def prefetch(self, rank, version):
        """The last answer."""
        if not (answer := self.ask(rank, "prefetch", version)).get("ready", True):
            return eventually(lambda: (a := self.ask(rank, "poll", version)).get("ready", 1) and a)
        return answer

    def check(self, rank, weights, *place):
        assert unlike(rank.engine.model, plainly_loaded(self.kinds, weights, *place)) == []


def settled(rank):
    rank._context.offers.wait()
    return rank


def at_once(work, each):
    with ThreadPoolExecutor(len(each)) as pool:
        return list(pool.map(work, each))


def without(*names):
    return lambda weights: {name: t for name, t in weights.items() if name not in names}


def transports(rank):
    return {source["transport"] for source in rank.outcome.as_json()["sources"]}


@pytest.fixture
def site_of(server, connect, model, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTWIRE_SERVER", server)
    monkeypatch.setenv("WEIGHTWIRE_TIMEOUT", "20")
    with ExitStack() as stack:
        yield lambda *kinds: Site(kinds, tmp_path, connect(), model, stack)


@pytest.mark.parametrize("name", quirks.MODELS)
def test_every_way_to_the_weights_equals_a_plain_load(site_of, name):
    site = site_of(*(kinds := quirks.MODELS[name]))
    first, second = site.start(), site.start()
    for rank in (first, second):
        site.check(rank, site.checkpoint)
    assert first._context.weights.plan.streamed == {
        f"layers.{number}.{own}" for number, kind in enumerate(kinds) for own in kind.streams
    }
    assert (first.outcome.form, second.outcome.form) == (SHARDS, kinds[0].second)

    versions = {"a": site.publish("a", 1), "b": site.publish("b", 2)}
    for rank, order in ((first, "aba"), (second, "b")):
        before = addresses(rank.engine.model)
        for version in order:
            with torch.inference_mode(rank is second):
                site.apply(rank, version)
            site.check(rank, versions[version])
            assert addresses(rank.engine.model) == before


@pytest.mark.parametrize("kind", [quirks.PaddedVocabulary, Repacks])
def test_a_rank_takes_deltas_from_the_version_that_it_started_at(site_of, monkeypatch, kind):
    monkeypatch.setenv("WEIGHTWIRE_TRANSPORT", "tcp")
    site = site_of(kind, kind)
    weights = weights_for(site.kinds, 1)
    site.trainer.publish(site.model, "a", weights, delta=True)
    rank = site.start("a")
    for first, version in enumerate("bc"):
        for tensor in weights.values():
            tensor.view(-1)[first::100] += 1
        site.trainer.publish(site.model, version, weights, delta=True)
        site.apply(rank, version)
        site.check(rank, weights)
        load = rank.outcome.as_json()
        # A model that was post-processed has the checkpoint's bytes only after its first update.
        if kind is not Repacks or version == "c":
            assert 0 < load["wire_bytes"] < 0.05 * load["nbytes"]


def test_ranks_take_only_their_shares_from_peers_of_another_layout(site_of):
    site = site_of(Fused, quirks.Interleaved, quirks.TransposedExperts, quirks.MappedExperts)
    whole = site.start()
    weights = site.publish("a", 1)
    ranks = site.start_group(2)
    for number, rank in enumerate(ranks):
        site.check(rank, site.checkpoint, number, 2)
        assert rank.outcome.as_json()["nbytes"] * 2 == whole.outcome.as_json()["nbytes"]
        assert transports(rank) - {"storage"}
    at_once(lambda rank: site.apply(rank, "a"), ranks)
    for number, rank in enumerate(ranks):
        site.check(rank, weights, number, 2)


@pytest.mark.parametrize("kind", [Plain, quirks.CacheScales, quirks.QuantizesOnLoad])
def test_a_replica_starts_at_a_version_from_one_that_was_updated_to_it(site_of, kind):
    site = site_of(kind)
    first, weights = site.start(), site.publish("a", 1)
    site.apply(first, "a")
    site.holding.release()
    second = site.start("a")
    site.check(second, weights)
    assert second.outcome.form == kind.second


@pytest.mark.parametrize(
    ("kind", "change", "culprit"),
    [
        (Fused, without("layers.0.k"), "layers.0.k"),
        (Fused, lambda w: w | {"layers.0.k": torch.zeros(6, 6)}, "layers.0.k"),
        (Fused, lambda w: w | {"layers.0.k": w["layers.0.k"].to(torch.int8)}, "layers.0.k"),
        (Fused, lambda w: w | {"layers.0.unknown": torch.zeros(1)}, "unknown"),
        (quirks.MappedExperts, without("layers.0.expert.2"), "expert.2"),
        (quirks.Requantizes, without("layers.0.scale.1"), "scale.1"),
        (quirks.Latent, without("layers.0.kv_a"), "kv_a"),
        (quirks.NotesAFloat, without("layers.0.scale"), "scale"),
        (quirks.Dequantizes, without("layers.0.scale"), "scale"),
        (quirks.Tied, lambda w: w | {"layers.0.head": torch.zeros(8, 6)}, "head"),
        (quirks.HoldsItsParameter, without(), "holds on to 'layers.0.weight'"),
    ],
)
def test_a_refused_update_changes_nothing(site_of, kind, change, culprit):
    site = site_of(kind, quirks.ClearsWhatItDerives if kind is quirks.Latent else Plain)
    rank = site.start()
    site.publish("a", 1, change)
    with pytest.raises(WeightwireError, match=culprit):
        site.apply(rank, "a")
    site.check(rank, site.checkpoint)
    assert not (rank.problem or rank.is_torn)


def test_a_frozen_tensor_may_not_share_its_place_with_one_that_changes(site_of):
    site = site_of(quirks.Tied)
    rank = site.start()
    site.publish("a", 1, without("layers.0.head"), frozen=["*"])
    with pytest.raises(WeightwireError, match=r"layers\.0\.head"):
        site.apply(rank, "a")
    site.check(rank, site.checkpoint)


def test_a_version_may_fuse_tensors_and_leave_out_a_tied_one(site_of):
    def fuse(weights):
        weights["layers.0.qkv"] = torch.cat([weights.pop(f"layers.0.{each}") for each in "qkv"])
        return without("layers.1.head")(weights)

    site = site_of(Fused, quirks.Tied)
    rank, weights = site.start(), site.publish("a", 1, fuse)
    site.apply(rank, "a")
    site.check(rank, weights)


def test_a_loader_that_departs_from_its_trace_is_left_to_the_engine(site_of):
    site = site_of(quirks.FlipsByAFlag)
    rank = site.start()
    site.check(rank, site.checkpoint)
    assert rank.outcome.form == "the engine's own loader"
    assert "otherwise than when it was traced" in str(rank.outcome)


def test_a_scale_that_a_later_version_lacks_has_its_default_again(site_of):
    site = site_of(quirks.CacheScales)
    rank = site.start()
    for version, more in (("a", {"layers.0.v_scale": torch.tensor(3.0)}), ("b", {})):
        weights = site.publish(version, 1, lambda weights, more=more: weights | more)
        site.apply(rank, version)
        site.check(rank, weights)


@BOTH_PATHS
def test_frozen_tensors_are_the_checkpoints_whatever_came_between(site_of, kind):
    site = site_of(kind, Plain)
    rank = site.start()
    part = site.publish("part", 1, without("layers.1.weight"), frozen=["layers.1.*"])
    whole = site.publish("whole", 2)
    for version, weights in (("part", part), ("whole", whole), ("part", part)):
        site.apply(rank, version)
        site.check(rank, site.checkpoint | weights)
    site.check(site.start("part"), site.checkpoint | part)


@pytest.mark.parametrize("kind", [quirks.PaddedVocabulary, Repacks, quirks.CacheScales])
def test_an_update_restores_what_sleep_has_discarded(site_of, kind):
    site = site_of(kind, Plain)
    rank = site.start()
    part = site.publish("part", 1, without("layers.1.weight"), frozen=["layers.1.*"])
    site.prefetch(rank, "part")
    rank.sleep(discards=True)
    for tensor in rank.engine.model.parameters():
        tensor.data.fill_(13)
    site.apply(rank, "part")
    assert rank.problem and not rank.offered
    assert rank.wake()
    site.check(rank, site.checkpoint | part)
    assert not rank.problem


def test_a_rank_that_sleeps_keeps_nothing_registered_and_serves_again_on_waking(
    site_of, monkeypatch
):
    monkeypatch.setenv("WEIGHTWIRE_TRANSPORT", "nixl")
    site = site_of(Plain)
    rank = site.start()
    rank._context.offers.wait()
    agents = rank.supply.node.transports["nixl"]._all()
    assert any(agent._registry.spans for agent in agents)
    rank.sleep(discards=False)
    assert not any(agent._registry.spans for agent in agents)
    rank.wake()
    rank._context.offers.wait()
    site.check(second := site.start(), site.checkpoint)
    assert second.outcome.form == Plain.second


@BOTH_PATHS
def test_a_due_update_outlasts_a_refused_one_and_one_that_is_abandoned(site_of, kind):
    site = site_of(kind)
    rank = site.start()
    rank.sleep(discards=False)
    due = site.publish("due", 1)
    site.apply(rank, "due")
    site.publish("abandoned", 2)
    assert site.prefetch(rank, "abandoned")["ready"]
    site.publish("refused", 3, lambda weights: {"other": torch.ones(1)})
    assert "error" in site.prefetch(rank, "refused")
    assert rank.wake()
    site.check(rank, due)


def test_a_due_update_that_cannot_be_had_on_waking_tears_the_rank(site_of):
    site = site_of(Plain)
    rank = site.start()
    rank.sleep(discards=False)
    site.publish("due", 1)
    site.apply(rank, "due")
    site.trainer.retire(site.model, "due")
    site.publish("due", 2, lambda weights: {"other": torch.ones(1)})
    assert rank.wake()
    assert rank.is_torn and "due on waking" in rank.problem


def test_a_trace_reads_no_table_that_is_asleep(site_of):
    class Unsaved(quirks.MappedExperts):
        def build(self):
            super().build()
            self._non_persistent_buffers_set.add("table")

    site = site_of(Unsaved)
    rank = site.start()
    weights = site.publish("a", 1, lambda weights: {n: t.half() for n, t in weights.items()})
    table = rank.engine.model.layers[0].table
    kept = table.clone()
    rank.sleep(discards=False)
    table.copy_(kept.flip(0))
    site.apply(rank, "a")
    table.copy_(kept)
    assert rank.wake()
    site.check(rank, weights)


def test_where_graphs_keep_a_scale_an_update_may_not_change_it(site_of):
    class Scaled(quirks.Processing):
        def process(self):
            self.scale_float = self.weight.sum().item()

    site = site_of(Scaled)
    rank = site.start()
    rank.engine.keeps_scales = lambda: True
    site.publish("other", 1)
    with pytest.raises(TransferFailed, match="scale_float"):
        site.apply(rank, "other")
    weights = site.publish("same", 0)
    site.apply(rank, "same")
    site.check(rank, weights)


@pytest.mark.parametrize("then", ["a", "b"])
def test_a_failure_at_one_rank_tears_all_until_an_update_succeeds(site_of, then):
    def fail():
        raise RuntimeError("out of memory")

    def refused(rank):
        with pytest.raises(TransferFailed, match=r"stay paused.*out of memory"):
            site.apply(rank, "a")

    site = site_of(quirks.OnlyOnce, Repacks, quirks.Latent)
    ranks = site.start_group(2)
    versions = {"a": site.publish("a", 1), "b": site.publish("b", 2)}
    before = [addresses(rank.engine.model) for rank in ranks]
    ranks[1].engine.fault = fail
    at_once(refused, ranks)
    assert all(rank.is_torn for rank in ranks) and not ranks[1].offered
    at_once(lambda rank: site.apply(rank, then), ranks)
    for rank, old in zip(ranks, before, strict=True):
        site.check(rank, versions[then])
        assert addresses(rank.engine.model) == old and not rank.is_torn


@pytest.mark.parametrize("kind", [quirks.OnlyOnce, quirks.QuantizesOnLoad])
def test_a_failure_with_a_peers_tensors_leaves_no_trace(site_of, kind):
    def fail():
        raise RuntimeError("blank weights are not valid")

    site = site_of(kind, quirks.CacheScales, quirks.NotesAFloat, quirks.ScalesATable)
    site.start()
    rank = site.rank()
    rank.engine.fault = fail
    rank.start()
    site.check(rank, site.checkpoint)
    assert rank.outcome.form == SHARDS


def test_a_peers_tensors_of_another_form_leave_no_trace(site_of):
    site = site_of(quirks.AppendsAFloat, quirks.ScalesATable, quirks.DerivedNorm)
    site.start()
    site.check(rank := site.start(), site.checkpoint)
    assert "post-processing depends on the weights" in str(rank.outcome)


@BOTH_PATHS
@pytest.mark.parametrize("was_applied", [True, False])
def test_a_name_that_is_published_again_means_its_new_bytes(site_of, kind, was_applied):
    site = site_of(kind)
    rank = site.start()
    site.publish("a", 1)
    site.prefetch(rank, "a")
    if was_applied:
        site.apply(rank, "a")
    weights = site.publish_again("a", 2)
    site.check(site.start("a"), weights)
    assert site.prefetch(rank, "a")["ready"]
    site.apply(rank, "a")
    site.check(rank, weights)


def before_each(owner, method, action):
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: (action(), original(*args, **kwargs))[1])


@pytest.mark.parametrize("read", ["fill", "whole_tensors"])
def test_a_start_never_mixes_two_publications_of_a_name(site_of, read):
    site = site_of(Plain, quirks.Dequantizes)  # One is pulled, and the other streamed.
    site.publish("a", 1)
    rank = site.rank("a")
    before_each(rank.supply, read, lambda: site.publish_again("a", 2))
    with pytest.raises(Conflict, match="published again"):
        rank.start()


def test_ranks_never_start_at_two_publications_of_a_name(site_of):
    def start(rank):
        with pytest.raises(Conflict, match="published again"):
            rank.start()

    site, group, replaced = site_of(Fused), Group(2), threading.Event()
    site.publish("a", 1)
    early, late = ranks = [site.rank("a", number, group) for number in range(2)]
    before_each(early.engine, "process", lambda: (site.publish_again("a", 2), replaced.set()))
    described = late.supply.described

    def described_late(version, *timeout):
        assert version.name.variant or replaced.wait(20)
        return described(version, *timeout)

    late.supply.described = described_late
    at_once(start, ranks)


def test_what_the_engine_adds_after_loading_stays_and_is_not_served(site_of):
    class WithLora(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.lora = base, torch.zeros(1 << 15)

    site = site_of(Repacks)
    rank = site.start()
    model = rank.engine.model
    model.wrapper, model.layers[0].kv_cache = WithLora(model.layers[0]), torch.zeros(1 << 15)
    added = model.wrapper.lora, model.layers[0].kv_cache
    for seed, version in enumerate("ab", 1):
        weights = site.publish(version, seed)
        site.apply(rank, version)
        site.check(rank, weights)
        assert model.wrapper.lora is added[0] and model.layers[0].kv_cache is added[1]
        for tensor in added:
            tensor += 1
        rank.sleep(discards=False)
        rank.wake()
        settled(rank)
    site.check(second := site.start("b"), weights)
    assert second.outcome.form == PEER


@BOTH_PATHS
def test_weights_that_something_else_wrote_are_not_served_and_can_be_updated(site_of, kind):
    site = site_of(kind)
    rank, weights = site.start(), site.publish("a", 1)
    rank.engine.model.load_weights([])
    assert rank.problem and not rank.offered
    site.apply(rank, "a")
    site.check(rank, weights)


def test_raw_weights_are_freed_and_an_update_needs_one_layers_at_a_time(site_of):
    raws, most = [], []

    class Counted(Repacks, listed=False):
        def process(self):
            raws.append(weakref.ref(self.weight.untyped_storage()))
            most.append(sum(raw() is not None for raw in raws))
            super().process()

    site = site_of(Counted, Counted, Counted)
    site.publish("a", 1)
    gc.disable()  # A GPU runs out of memory long before the collector runs.
    try:
        for rank in (site.start(), site.start()):
            site.apply(rank, "a")
        assert most == [1] * 12
        assert not any(raw() for raw in raws)
    finally:
        gc.enable()


def test_the_variant_names_the_kernels_that_a_method_has_chosen():
    def variant(holder, choice):
        engine = ToyEngine([Plain])
        setattr(engine.model.layers[0], holder, method := quirks.Method())
        method.kernel = choice
        return variant_of(Weights(engine))

    choices = ["marlin", "cutlass", quirks.frozen, quirks.unset, True, False, torch.float16]
    variants = [variant(holder, each) for holder in ("quant_method", "scheme") for each in choices]
    assert len(set(variants[:7])) == len(set(variants[7:])) == 7
    assert variant("scheme", "cuda:0") == variant("scheme", "cuda:1")


def test_control_answers_every_request_with_the_ranks_status(site_of):
    site = site_of(Fused)
    rank, weights = site.start(), site.publish("a", 1)
    site.publish("short", 2, without("layers.0.v"))
    assert Control(rank).answer(None)["kind"] == "InvalidInput"
    assert site.ask(rank, "dance", "a")["kind"] == "InvalidInput"
    assert site.prefetch(rank, "short")["kind"] == "LayoutMismatch"
    assert site.prefetch(rank, "a")["version"] != "a"
    site.check(rank, site.checkpoint)
    assert site.ask(rank, "apply", "a")["version"] == "a"
    site.check(rank, weights)
