"""Stock clients on both ends, against `weightwire serve`, which is killed on the way."""

import pytest

from tests.modelexpress.support import weights
from tests.modelexpress.support.servers import Calls, Served
from tests.support.stores import minio
from tests.support.waiting import eventually

IDENTITY = {"model_name": "Acme/Heron", "dtype": "float32"}
MODES = pytest.mark.parametrize("from_peers", ["1", "0"], ids=["from the peer", "central"])


@pytest.fixture
def lasting(tmp_path):
    with Served("--store", f"sqlite://{tmp_path}/store.db") as served:
        yield served


def answers(peer, *call):
    """A stock channel backs off after a failure, so wait as its own retries would."""
    return eventually(lambda: peer.call("answers", *call))


@MODES
def test_weights_from_a_peer_survive_the_loss_of_the_store(stock_peers, from_peers):
    with Served(WEIGHTWIRE_TOKEN="sesame") as served:
        source, reader = stock_peers(served.address, 2, MX_P2P_METADATA=from_peers)
        worker_id = source.call("serve", "source", 1, **IDENTITY)
        for attempt in "before", "after":
            eventually(lambda: reader.call("ready", **IDENTITY) == [worker_id])
            assert reader.call("load", attempt, **IDENTITY) == weights.fingerprint(weights.Net(1))
            reader.call("stop", attempt)
            if attempt == "before":
                served.restart()
        with Calls(served.address, headers=[("authorization", "Bearer sesame")]) as calls:
            (ref,) = calls.ListSources().instances
            worker = calls.GetMetadata(mx_source_id=ref.mx_source_id, worker_id=worker_id).worker
        assert bool(worker.tensors) == (from_peers == "0")
        source.call("stop", "source")
        assert reader.call("ready", **IDENTITY) == []


@MODES
def test_a_trainer_publishes_whole_tensors(stock_peers, lasting, from_peers):
    trainer, generator = stock_peers(lasting.address, 2, MX_P2P_METADATA=from_peers)
    trainer.call("join")
    slot = trainer.call("bind", "policy", 1)
    for step in 1, 2:
        trainer.call("step", step)
        trainer.call("create", "policy", uid := f"step-{step}", [slot])
        assert trainer.call("state", uid) == "STAGING"
        assert trainer.call("publish", uid) == "READY"
        if step == 1:
            lasting.restart()
            answers(trainer, uid), answers(generator, uid)
        assert generator.call("read", uid)[0] == weights.sha256_of(weights.state(step))
        trainer.call("delete", uid)
        trainer.call("release", uid)
        with Calls(lasting.address) as calls:
            assert not calls.ListWeightVersionShards(version_id=uid).shards


def test_checkpoints_and_deltas_through_s3(stock_peers, lasting, tmp_path):
    with minio() as store:
        (peer,) = stock_peers(lasting.address, **store.env)
        peer.call("join")
        peer.call("start_storing", "policy", str(tmp_path), store.fresh_uri())
        for step, base in (1, "base"), (2, "step-1"), (3, None), (4, "step-3"):
            peer.call("store", uid := f"step-{step}", step, base)
            if step == 2:
                lasting.restart()
                answers(peer, uid)
            assert peer.call("apply", uid) == weights.sha256_of(weights.state(step))
