"""Rules at the holders, and tokens that rotate under a running fleet."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import weightwire as ww
from tests.support.layouts import assert_same_bytes
from tests.support.rules import ADMIN, RIGHTS, look_often, replace, write_rules
from tests.support.waiting import eventually, free_port
from weightwire.cli.admin import drain_holder, retire_version
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.peer_pb2 import Open, Refusal
from weightwire.transfer.reading.handshake import Refused, hear_greeting, shake_hands

WEIGHTS = {"w": torch.arange(1000)}
ERRANDS = [field.name for field in Open.DESCRIPTOR.oneofs_by_name["errand"].fields]


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def ruled(tmp_path, address, connect):
    with ww.serve(address, **write_rules(tmp_path)):
        yield lambda token, **settings: connect(address, token=token, **settings)


def listed(client, model="policy"):
    return client._node.directory.list(model, 5)[0]


def knock(client, version, keys, transport="tcp", errand=None, model=None):
    """Straight at the holder, with these secrets. Returns why it refuses, if it does."""
    holder, name = version.holders[0], version.record.name
    asked = {"inquiry": name, "drain": True}
    opening = Open(**{errand: asked[errand]}) if errand else Open(transport=transport)
    opening.holder_id, opening.content = holder.id, version.record.content
    opening.model = model or name.model
    kind = {None: "opened", "inquiry": "inventory", "drain": "draining"}[errand]
    with closing(client._node.transports[transport].dial(holder, 5)) as channel:
        try:
            shake_hands(channel, hear_greeting(channel), keys, opening, kind, lambda _: None)
        except Refused as refused:
            return refused.reason


def keys_of(client, model):
    client._node.directory.find(pb.Name(model=model, version="any"), "", "", 0, 5)
    return client._node.directory.keyring.to_read(model)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("trainer", "worker"), (ADMIN, "worker"), ("trainer", ADMIN)]
)
def test_callers_with_different_tokens_exchange_weights(ruled, transport, theirs, ours):
    holding = ruled(theirs, transport=transport).publish("policy", "1", WEIGHTS)
    assert_same_bytes(ruled(ours, transport=transport).pull("policy", "1").tensors, WEIGHTS)
    holding.wait_for_readers(1)
    holding.release()
    assert_same_bytes(ruled(theirs, transport=transport).pull("policy", "1").tensors, WEIGHTS)


def test_each_verb_names_the_right_that_it_lacks(ruled):
    ruled("trainer").publish("policy", "1", WEIGHTS)
    worker, neighbour = ruled("worker", timeout=300), ruled("neighbour", timeout=300)
    for verb in (
        lambda: worker.publish("policy", "2", WEIGHTS),
        lambda: worker.publish("policy", "1", {"w": torch.zeros(3)}),
        lambda: worker.publish("policy", "1", WEIGHTS, variant="code"),
        lambda: worker.publish("policy", "3", WEIGHTS, rank=0, world_size=2, run="a"),
        lambda: worker.retire("policy", "1"),
    ):
        with pytest.raises(ww.Unauthorized, match="'worker' may not publish 'policy'"):
            verb()
    for verb in (neighbour.pull, neighbour.describe, neighbour.wait):
        with pytest.raises(ww.Unauthorized, match="'neighbour' may not read 'policy'"):
            verb("policy", "1")
    assert [(info.version, info.holders) for info in worker.versions("policy")] == [("1", 1)]


def test_a_retire_that_is_refused_leaves_the_archive_alone(ruled, address, tmp_path, monkeypatch):
    archive = str(tmp_path / "archive")
    trainer, worker = (ruled(token, archive=archive) for token in ("trainer", "worker"))
    with trainer.publish("policy", "1", WEIGHTS) as holding:
        holding.save()
    monkeypatch.setenv("WEIGHTWIRE_TOKEN", "worker")
    for retire in (worker.retire, partial(retire_version, address, archive)):
        with pytest.raises(ww.Unauthorized, match="may not publish"):
            retire("policy", "1")
    assert_same_bytes(worker.pull("policy", "1", timeout=1).tensors, WEIGHTS)
    trainer.retire("policy", "1")
    assert trainer.versions("policy") == []


@pytest.mark.parametrize("way", ["tcp", "local"])
def test_a_holder_refuses_every_errand_without_its_models_grant(ruled, way):
    ruled("trainer").publish("policy", "1", WEIGHTS)
    worker, neighbour = ruled("worker"), ruled("neighbour")
    version = listed(worker)
    for errand in (None, *ERRANDS):
        for keys in ([], [""], ["wrong"], ["worker"], keys_of(neighbour, "other")):
            assert knock(worker, version, keys, way, errand) == Refusal.UNAUTHORIZED
    grant = keys_of(worker, "policy")
    assert knock(worker, version, grant, way) is None
    assert knock(worker, version, grant, way, "inquiry") is None
    assert knock(worker, version, grant, way, "drain") == Refusal.UNAUTHORIZED


def test_a_grant_for_one_of_a_holders_models_opens_no_other(ruled):
    holder, neighbour = ruled(ADMIN), ruled("neighbour")
    for model in ("policy", "other"):
        holder.publish(model, "1", WEIGHTS)
    keys = keys_of(neighbour, "other")
    assert knock(neighbour, listed(holder, "other"), keys) is None
    assert knock(neighbour, listed(holder), keys, model="other") == Refusal.NOT_HELD
    assert knock(neighbour, listed(holder), keys, "tcp", "inquiry", "other") == Refusal.UNAUTHORIZED


def test_a_grant_lapses_at_the_holder_and_the_rest_go_on(tmp_path, monkeypatch, connect):
    look_often(monkeypatch)
    with ww.serve(**write_rules(tmp_path, grant_seconds=1.5), lease=0.8) as coordinator:
        trainer, worker = (connect(coordinator.address, token=t) for t in ("trainer", "worker"))
        trainer.publish("policy", "1", WEIGHTS)
        version = listed(worker)
        eventually(lambda: knock(worker, version, keys_of(worker, "policy")) is None)
        stolen = keys_of(worker, "policy")
        write_rules(tmp_path, {"trainer": RIGHTS["trainer"]}, grant_seconds=1.5)
        eventually(lambda: knock(worker, version, stolen) == Refusal.UNAUTHORIZED)
        assert knock(worker, version, ["trainer"]) == Refusal.UNAUTHORIZED
        assert worker._node.directory.secrets_for("policy") == ()
        eventually(lambda: knock(worker, version, keys_of(trainer, "policy")) is None)


def test_a_holder_catches_up_with_grants_between_heartbeats(tmp_path, monkeypatch, connect):
    look_often(monkeypatch)
    with ww.serve(**write_rules(tmp_path, grant_seconds=997), lease=600) as coordinator:
        trainer, worker = (connect(coordinator.address, token=t) for t in ("trainer", "worker"))
        trainer.publish("policy", "1", WEIGHTS)
        time.sleep(1.1)  # For the first heartbeat.
        old = set(keys_of(trainer, "policy"))
        write_rules(tmp_path, grant_seconds=61.3)
        eventually(lambda: set(keys_of(worker, "policy")) - old)
        late = connect(coordinator.address, token="worker")
        assert_same_bytes(late.pull("policy", "1").tensors, WEIGHTS)


def test_a_reader_asks_for_a_grant_when_it_has_none_left(ruled):
    ruled("trainer").publish("policy", "1", WEIGHTS)
    worker = ruled("worker")
    keys_of(worker, "policy-other")
    assert knock(worker, listed(worker), worker._node.directory.secrets_for("policy")) is None


def test_a_reader_that_dials_before_the_holder_has_its_grant_is_not_refused(ruled, monkeypatch):
    trainer, worker, pulled = ruled("trainer"), ruled("worker"), []
    keyring = trainer._node.directory.keyring

    def learn_late(grants, learn=keyring.learn):
        if not pulled:
            pulled.append(pool.submit(worker.pull, "policy", "1"))
            time.sleep(0.4)
        learn(grants)

    monkeypatch.setattr(keyring, "learn", learn_late)
    with ThreadPoolExecutor() as pool:
        trainer.publish("policy", "1", WEIGHTS)
    assert_same_bytes(pulled[0].result().tensors, WEIGHTS)


def test_readers_bring_back_what_was_published_and_nothing_else(tmp_path, address, connect):
    ours = write_rules(tmp_path) | {"lease": 1}
    with ww.serve(address, **ours):
        trainer, worker = connect(address, token="trainer"), connect(address, token="worker")
        for version in "ba":
            with trainer.publish("policy", version, WEIGHTS):
                record = worker.pull("policy", version)._offer.record
    with ww.serve(address, **ours):
        eventually(lambda: [info.version for info in trainer.versions("policy")] == ["b", "a"])
        assert_same_bytes(trainer.pull("policy", "a").tensors, WEIGHTS)
        for change in ({"stamp": record.stamp + 1, "content": "x"}, {"name": {"version": "c"}}):
            forged = pb.Record.FromString(record.SerializeToString())
            forged.MergeFrom(pb.Record(**change))
            with pytest.raises(ww.Unauthorized, match="may not publish"):
                worker._node.directory.announce(forged, None, 5)


def test_a_reader_brings_a_version_back_after_the_coordinators_token_has_rotated(
    tmp_path, address, connect, monkeypatch
):
    look_often(monkeypatch)
    (own := tmp_path / "own").write_text("old")
    ours = {"access": write_rules(tmp_path)["access"], "token_file": own, "lease": 1}
    with ww.serve(address, **ours):
        trainer, worker = connect(address, token="trainer"), connect(address, token="worker")
        with trainer.publish("policy", "1", WEIGHTS):
            offer = worker.pull("policy", "1")._offer
        first = offer.record.seal
        replace(own, "new")
        eventually(lambda: offer.record.seal != first)
    with ww.serve(address, **ours):
        assert_same_bytes(trainer.pull("policy", "1").tensors, WEIGHTS)


def test_one_who_may_only_read_loads_a_checkpoint_and_serves_it_once_it_is_listed(
    tmp_path, connect, caplog
):
    save_file(WEIGHTS, file := tmp_path / "model.safetensors")
    with ww.serve(**write_rules(tmp_path, {"worker": {"read": "*"}}), lease=1) as coordinator:
        worker, admin = (connect(coordinator.address, token=t) for t in ("worker", ADMIN))
        info = worker.resolve(file)
        assert_same_bytes(worker.load(file).tensors, WEIGHTS)
        assert "may not publish" in caplog.text and admin.versions(info.model) == []
        admin.resolve(file)
        eventually(lambda: admin.versions(info.model)[0].holders == 1)


def test_a_holder_is_drained_by_its_own_token_or_the_coordinators(ruled, address, monkeypatch):
    ruled("trainer", name="a").publish("policy", "1", WEIGHTS)
    (worker := ruled("worker", name="b")).pull("policy", "1")
    monkeypatch.setenv("WEIGHTWIRE_TOKEN", "worker")
    with pytest.raises(ww.Unauthorized, match="it has another token: set"):
        drain_holder(address, "a", 5)
    drain_holder(address, "b", 5)
    assert [holder.name for holder in listed(worker).holders] == ["a"]
    monkeypatch.setenv("WEIGHTWIRE_TOKEN", ADMIN)
    drain_holder(address, "a", 5)
    assert not listed(worker).holders


@pytest.mark.parametrize("has_rules", [False, True])
def test_the_shared_token_rotates_with_no_failed_pull(tmp_path, monkeypatch, connect, has_rules):
    look_often(monkeypatch)
    files = [tmp_path / f"token-{number}" for number in range(3)]
    for file in files:
        file.write_text("old")
    rules = {"access": write_rules(tmp_path)["access"]} if has_rules else {}
    with ww.serve(token_file=files[0], **rules) as coordinator:
        holder, reader = (connect(coordinator.address, token_file=file) for file in files[1:])
        holder.publish("policy", "1", WEIGHTS)
        for text in ("new\nold\n", "new\n"):
            for file in files:
                replace(file, text)
                time.sleep(0.02)
                assert_same_bytes(reader.pull("policy", "1", serve=False).tensors, WEIGHTS)
        assert knock(reader, listed(reader), ["old"]) == Refusal.UNAUTHORIZED
        with pytest.raises(ww.Unauthorized):
            connect(coordinator.address, token="old").versions("policy")
