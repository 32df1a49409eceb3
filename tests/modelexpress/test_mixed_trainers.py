"""Trainers: stock to ours, and ours to stock."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.modelexpress.support.servers import Served, code_of
from tests.modelexpress.support.weights import SHAPES, sha256_of, state
from tests.support import sharding
from tests.support.waiting import after_first_piece, eventually
from weightwire.cli.worker import call_all
from weightwire.integrations import modelexpress as mx
from weightwire.modelexpress.protocol.refit_pb2 import RegisterWorkerRequest
from weightwire.modelexpress.protocol.services import REFIT


def training(stock_peers, server, folder, size=1, **variables):
    ranks = stock_peers(server, size, **variables)
    for number, rank in enumerate(ranks):
        rank.begin("join", str(folder / "group"), number, size)
    for rank in ranks:
        rank.result()
    return ranks, call_all(ranks, "bind", "policy", 1)


def published(ranks, slots, step):
    call_all(ranks, "step", step)
    ranks[0].call("create", "policy", uid := f"step-{step}", slots)
    assert "READY" in call_all(ranks, "publish", uid)
    return uid


def columns(rank, size=2):
    """Cut across the trainer's own cut, wherever there is a second axis."""
    cut = {name: sharding.part(t, (t.ndim - 1, size, rank)) for name, t in state(0).items()}
    return sharding.blanked(cut)


@pytest.mark.parametrize("digests", [False, True], ids=["no digests", "digests"])
def test_stock_ranks_to_another_layout(stock_peers, server, calls, connect, tmp_path, digests):
    variables = {"MX_RESHARD_PUBLISH_DIGEST": str(int(digests))}
    ranks, slots = training(stock_peers, server, tmp_path, 2, **variables)
    readers = [(connect(), columns(rank)) for rank in range(2)]
    for step in 1, 2:
        uid = published(ranks, slots, step)
        holdings = [mx.pull(client, uid, into) for client, into in readers]
        for holding, (_, into) in zip(holdings, readers, strict=True):
            sharding.assert_holds(into, state(step))
            assert (holding.model, holding.version) == ("policy", uid)
            assert holding.report.checked == digests
            assert sum(s.transport == "nixl" for s in holding.report.sources) == 2
        ranks[0].call("delete", uid)
        call_all(ranks, "release", uid)  # Which it could not, had a lease been left.
        assert not calls.ListWeightVersionShards(version_id=uid).shards

        # The trainer has moved on. Whoever comes now needs no opt-in, and is told as much.
        late = connect()
        holding = late.pull("policy", late.wait("policy"), serve=False)
        assert sha256_of(holding.tensors) == sha256_of(state(step))
        assert holding.report.checked == digests
    with pytest.raises(ww.Unavailable, match="not READY"):
        mx.pull(late, uid)


def test_bytes_that_changed_under_their_digest_are_refused(stock_peers, server, connect, tmp_path):
    (trainer,), slots = training(stock_peers, server, tmp_path, MX_RESHARD_PUBLISH_DIGEST="1")
    uid = published([trainer], slots, 1)
    trainer.call("step", 2)
    with pytest.raises(ww.TransferFailed, match="do not match its digest") as failure:
        mx.pull(connect(), uid, into := columns(0))
    assert not failure.value.dirty and sharding.is_blank(into)


def test_the_lease_holds_the_trainer_and_outlives_its_first_term(
    stock_peers, server, calls, connect, tmp_path
):
    (trainer,), slots = training(stock_peers, server, tmp_path)
    uid = published([trainer], slots, 1)
    (shard,) = calls.ListWeightVersionShards(version_id=uid).shards
    ids = {"version_id": uid, "source_slot_id": slots[0], "worker_id": shard.worker_id}

    def delete_and_wait_for_renewals():
        trainer.call("delete", uid)
        first = leased_until(calls, uid)
        eventually(lambda: leased_until(calls, uid) > first + 4000)
        assert code_of(calls.DeleteWeightVersionShard, **ids) == "FAILED_PRECONDITION"

    with after_first_piece(delete_and_wait_for_renewals):
        holding = mx.pull(connect(buffer_bytes="1MiB", stale_after=4, lease=2), uid)
    assert sha256_of(holding.tensors) == sha256_of(state(1))
    trainer.call("release", uid)


@pytest.mark.parametrize("store", ["lost", "kept"])
def test_a_restart_in_mid_pull_fails_it_only_if_the_lease_is_lost(
    stock_peers, connect, tmp_path, store
):
    with Served("--store", f"sqlite://{tmp_path}/db" if store == "kept" else "sqlite://") as served:
        (trainer,), slots = training(stock_peers, served.address, tmp_path)
        uid, client = published([trainer], slots, 1), connect(served.address, buffer_bytes="1MiB")

        def restart():
            served.restart()
            client._node.link_to(REFIT).call("RegisterWorker", anybody(), 20)  # It has redialled.

        with after_first_piece(restart):
            if store == "kept":
                assert sha256_of(mx.pull(client, uid).tensors) == sha256_of(state(1))
            else:
                with pytest.raises(ww.TransferFailed, match="lease was lost"):
                    mx.pull(client, uid)
                assert not client.versions("policy")


def anybody():
    return RegisterWorkerRequest(
        worker={"worker_id": "w", "role": 1, "model_name": "m"}, ttl_seconds=1
    )


def leased_until(calls, uid):
    (record,) = [r for r in calls.Survey().versions if r.version.uid == uid]
    return record.leases[0].expires_at_unix_ms


def test_our_ranks_to_a_stock_generator(stock_peers, server, calls, connect):
    (generator,) = stock_peers(server)
    clients, agents = [connect(), connect()], []
    shards = [{n: sharding.part(t, (0, 2, rank)) for n, t in state(0).items()} for rank in range(2)]
    for step in 1, 2:
        for rank, own in enumerate(shards):
            for name, tensor in state(step).items():
                own[name].tensor.copy_(sharding.part(tensor, (0, 2, rank)).tensor)
        holdings = [
            client.publish("policy", f"{step}", shards[rank], rank=rank, world_size=2, run="a")
            for rank, client in enumerate(clients)
        ]
        first = mx.offer(holdings[0], uid := f"step-{step}", create=True, digests=True)
        assert generator.call("state", uid) == "STAGING"
        mx.offer(holdings[1], uid, create=True, digests=True)
        assert generator.call("read", uid) == [sha256_of(state(step)), [True]]
        agents.append(json.loads(first._offering.manifest().manifest)["agent_name"])
        for holding in holdings:
            holding.release()
        assert generator.call("state", uid) == "RELEASING"
        assert not calls.ListWeightVersionShards(version_id=uid).shards
    assert agents[0] == agents[1], "the same memory was registered again"


def test_our_rank_beside_a_stock_one_in_a_stock_controllers_version(
    stock_peers, server, calls, connect, tmp_path
):
    (trainer,), slots = training(stock_peers, server, tmp_path)
    trainer.call("create", "policy", "v", [*slots, "value head"])
    assert trainer.call("publish", "v") == "STAGING"
    holding = connect().publish("policy", "head", head := {"value": torch.randn(5, 7)})
    offering = mx.offer(holding, "v", slot="value head")
    expected = sha256_of(state(1) | head)
    assert trainer.call("read", "v")[0] == expected
    assert sha256_of(mx.pull(connect(), "v").tensors) == expected
    assert set(SHAPES) < set(expected)

    worker = {"worker_id": "g", "role": "WORKER_ROLE_GENERATOR", "model_name": "policy"}
    calls.RegisterWorker(worker=worker, ttl_seconds=60)
    lease = calls.RegisterVersionLease(version_id="v", worker_id="g", ttl_seconds=60).lease
    with ThreadPoolExecutor(1) as pool:
        releasing = pool.submit(holding.release)
        eventually(lambda: trainer.call("state", "v") == "RELEASING")
        assert offering._offering.manifest().manifest and not releasing.done()
        calls.DeleteVersionLease(version_id="v", worker_id="g", lease_id=lease.lease_id)
        releasing.result()
    assert [s.source_slot_id for s in calls.ListWeightVersionShards(version_id="v").shards] == slots
