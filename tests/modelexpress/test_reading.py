"""`pull`, against peers that can be made to misbehave: our own offerings."""

import hashlib
import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.modelexpress.support import refitting as r
from tests.modelexpress.support.offers import as_replica
from tests.modelexpress.support.weights import Net, fingerprint, sha256_of, state
from tests.support import sharding
from tests.support.waiting import after_first_piece, eventually
from weightwire.integrations import modelexpress as mx
from weightwire.modelexpress.offering import trainer
from weightwire.modelexpress.reading import leases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IDENTITY = mx.Identity("m", dtype="float32")


def offered(connect, states, uid="v", **options):
    holdings = [
        connect().publish("m", f"own {uid}", own, rank=rank, world_size=len(states), run="a")
        for rank, own in enumerate(states)
    ]
    return [mx.offer(holding, uid, create=True, **options) for holding in holdings]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_any_layout_to_any_other(connect, seed, device):
    rng = random.Random(seed)
    shapes = {"wide": (rng.randint(40, 90), 5000), "cube": (7, rng.randint(20, 60), 1100)}
    whole = sharding.indexed(shapes | {"long": (300_001,), "scalar": (), "few": (2, 3)})
    size, digests = rng.randint(1, 3), seed % 2 == 1

    def cut(tensor, axis, parts, which):
        return sharding.part(tensor, *[(axis, parts, which)][: tensor.ndim], device=device)

    axes = {name: rng.randrange(max(t.ndim, 1)) for name, t in whole.items()}
    ranks = [{n: cut(t, axes[n], size, rank) for n, t in whole.items()} for rank in range(size)]
    offered(connect, ranks, digests=digests)
    client = connect(buffer_bytes=rng.choice(["1MiB", "256MiB"]))
    for _ in range(4):
        parts, dtype = rng.choice([1, 2, 3, 40]), rng.choice([torch.float32, torch.bfloat16])
        into = {}
        for name, tensor in whole.items():
            shard = cut(tensor, rng.randrange(max(tensor.ndim, 1)), parts, rng.randrange(parts))
            own = shard.tensor.to(dtype)
            if own.ndim > 1 and rng.random() < 0.5:
                own = own.transpose(0, 1).contiguous().transpose(0, 1)
            into[name] = ww.Shard(own, shard.offset, shard.global_shape)
        holding = mx.pull(client, "v", sharding.blanked(into), cast=True, serve=False)
        sharding.assert_holds(into, whole)
        assert holding.report.checked == digests


def test_only_short_gaps_are_read_and_all_that_is_read_is_reported(connect):
    whole = sharding.indexed({"far": (64, 8192), "near": (512, 256)})
    offered(connect, [whole])
    offered(connect, [whole], "digested", digests=True)

    def read(uid, name):
        into = sharding.blanked({name: sharding.part(whole[name], (1, 2, 1))})
        report = mx.pull(connect(), uid, into, serve=False).report
        sharding.assert_holds(into, whole)
        return round(report.wire_bytes / report.nbytes, 1)

    assert [read("v", "far"), read("v", "near"), read("digested", "far")] == [1, 2, 4]


def test_ties_staging_and_modules(connect):
    source = Net(1)
    source.packed.data = source.packed.data.contiguous()
    offered(connect, [source], digests=True)
    holding = mx.pull(connect(), "v", net := Net(2), staged=True)
    assert fingerprint(net) == fingerprint(Net(2))
    holding.apply()
    assert sha256_of(net.state_dict()) == sha256_of(source.state_dict())
    assert (
        holding.report.checked and holding.report.nbytes == connect().describe("m", "own v").nbytes
    )

    source = Net(3)
    offered(
        connect, [{name: t.clone().contiguous() for name, t in source.state_dict().items()}], "same"
    )
    mx.pull(connect(), "same", net)
    assert sha256_of(net.state_dict()) == sha256_of(source.state_dict())
    apart = {name: torch.rand_like(t) for name, t in net.state_dict().items() if "weight" in name}
    offered(connect, [apart], "apart")
    with pytest.raises(ww.LayoutMismatch, match="share memory"):
        mx.pull(connect(), "apart", {name: net.state_dict()[name] for name in apart})
    with pytest.raises(ww.LayoutMismatch, match="the version lacks"):
        mx.pull(connect(), "apart", net)


def test_readers_that_start_together_read_the_trainer_once(connect):
    whole = sharding.indexed({"w": (4000, 4000)})
    offered(connect, [whole])
    first, others = connect(name="first", buffer_bytes="1MiB"), [connect(), connect()]
    with ThreadPoolExecutor(2) as pool:
        pulls = []

        def follow():
            pulls.extend(
                pool.submit(mx.pull, client, "v", {"w": torch.empty(4000, 4000)})
                for client in others
            )
            eventually(lambda: any(offer.pulls for offer in list(first._node._offers.values())))

        with after_first_piece(follow):
            mx.pull(first, "v", {"w": torch.empty(4000, 4000)})
        for holding in (pull.result() for pull in pulls):
            assert torch.equal(holding.tensors["w"], whole["w"]) and not holding.report.checked
    assert any("first" in [s.name for s in pull.result().report.sources] for pull in pulls)


def test_bytes_that_change_after_their_digest_was_checked_are_caught(connect):
    offered(connect, [tensors := {"w": torch.zeros(1 << 20)}], digests=True)
    with (
        after_first_piece(lambda: tensors["w"].fill_(1)),
        pytest.raises(ww.TransferFailed, match="do not match its digest"),
    ):
        mx.pull(connect(buffer_bytes="1MiB"), "v")


def test_another_worker_of_the_slot_takes_over(connect, calls):
    assert r.create(calls, expected_source_slots=["a"]) == "OK"
    offerings = [mx.offer(connect().publish("m", "own", state(1)), "v", slot="a") for _ in "ab"]
    first, second = sorted(offerings, key=lambda offering: offering.worker_id)
    with after_first_piece(first.release):
        holding = mx.pull(connect(buffer_bytes="1MiB"), "v", serve=False)
    assert sha256_of(holding.tensors) == sha256_of(state(1)) and r.state_of(calls) == r.READY
    assert {s.name for s in holding.report.sources} == {first.worker_id, second.worker_id}
    assert [s.name for s in mx.pull(connect(), "v").report.sources] == [second.worker_id]


@pytest.mark.parametrize("digests", [False, True])
def test_a_restarted_trainers_bytes_never_mix_with_its_earlier_ones(connect, calls, digests):
    assert r.create(calls, expected_source_slots=["a"]) == "OK"
    for seed in 1, 2:
        holding = connect().publish("m", str(seed), state(seed))
        offering = mx.offer(holding, "v", slot="a", digests=digests)
        assert sha256_of(mx.pull(connect(), "v").tensors) == sha256_of(state(seed))
        offering._offering._held.close()  # As a crash would, with no farewell.


def test_a_version_that_our_own_ranks_fill_is_read_as_ours(connect):
    halves = [{"w": sharding.part(torch.arange(8.0), (0, 2, rank))} for rank in range(2)]
    holdings = [
        connect().publish("m", "v", own, rank=rank, world_size=2, run="a")
        for rank, own in enumerate(halves)
    ]
    for holding in holdings:
        mx.offer(holding, "v", create=True)
    pulled = mx.pull(connect(), "v")
    assert pulled.tensors["w"].equal(torch.arange(8.0)) and pulled.report.checked
    holdings[0].wait_for_readers(1)


def test_ctrl_c_ends_the_wait_for_a_dead_slot(connect, calls):
    assert r.create(calls, expected_source_slots=["a"]) == r.register(calls, "t") == "OK"
    assert r.fill(calls, "a", manifest_endpoint="127.0.0.1:9") == "OK"

    def dialling():
        return any(thread.name.startswith("weightwire-dial_") for thread in threading.enumerate())

    def interrupt():
        eventually(lambda: calls.Survey().versions[0].leases and dialling())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        mx.pull(connect(), "v", timeout=3600)
    eventually(lambda: not dialling())
    assert not calls.Survey().versions[0].leases


def test_of_two_slots_with_one_box_the_first_is_read(connect, calls):
    assert r.create(calls, expected_source_slots=["z", "a"]) == "OK"
    for slot, seed in ("a", 2), ("z", 1):
        mx.offer(connect().publish("m", slot, state(seed)), "v", slot=slot)
    assert sha256_of(mx.pull(connect(), "v").tensors) == sha256_of(state(1))


def tensor_with(**changes):
    return lambda table: table["tensors"][0].update(changes)


def shard_with(**changes):
    return lambda table: table["tensors"][0]["shards"][0].update(changes)


def test_a_faulty_manifest_is_refused_before_any_write(connect, monkeypatch):
    holder, reader, write = connect(), connect(), trainer.write_shard_table
    holding = holder.publish("m", "own", {"w": torch.ones(4, 6)})
    for number, (fault, message) in enumerate(
        [
            (lambda table: table.update(schema="mx.reshard.shard_table.v2"), "schema"),
            (lambda table: table.pop("agent_name"), "no 'agent_name'"),
            (lambda table: table.update(tensors=7), "refused"),
            (lambda table: table.update(tensors=[]), "lists no tensors"),
            (lambda table: table.update(agent_meta_b64="!"), "refused"),
            (lambda table: table.update(agent_meta_b64="AAAA"), "NIXL"),
            (tensor_with(dtype="torch.qint8"), "not supported"),
            (tensor_with(elsize=2), "elsize"),
            (tensor_with(name=None), "not a string"),
            (tensor_with(full_shape=[4, 2**70]), "refused"),
            (tensor_with(full_shape=[8, 6]), "No rank holds"),
            (tensor_with(dtype="torch.int32"), "does not fit"),
            (shard_with(shape=[4, 7]), "contradict"),
            (shard_with(shape=[24]), "other dimensions"),
            (shard_with(shard_offset=[0, -1]), "whole number"),
            (shard_with(addr=1.5), "whole number"),
            (shard_with(addr=4096), "has not registered"),
            (shard_with(agent_name="other"), "another agent"),
            (shard_with(digest="0" * 32), "do not match its digest"),
        ]
    ):

        def faulty(*arguments, fault=fault):
            fault(table := json.loads(write(*arguments)))
            return json.dumps(table).encode()

        monkeypatch.setattr(trainer, "write_shard_table", faulty)
        into = sharding.blanked({"w": torch.empty(4, 6)})
        with (
            mx.offer(holding, str(number), create=True),
            pytest.raises(ww.WeightwireError, match=message) as failure,
        ):
            mx.pull(reader, str(number), into)
        assert sharding.is_blank(into) and not getattr(failure.value, "dirty", False)


def test_a_manifest_must_be_the_one_that_was_announced(connect):
    (offering,) = offered(connect, [state(1)])
    manifest = offering._offering.manifest()
    manifest.manifest += b" "
    manifest.manifest_digest = hashlib.sha256(manifest.manifest).hexdigest()
    with pytest.raises(ww.Unavailable, match="not the one that it announced"):
        mx.pull(connect(), "v")


def test_each_wait_ends_by_naming_what_is_missing(connect, calls):
    client = connect()
    with pytest.raises(ww.NotFound, match="no ModelExpress version 'v'"):
        mx.pull(client, "v", timeout=0)
    assert r.create(calls) == r.register(calls, "t") == "OK"
    assert r.fill(calls, "a", manifest_endpoint="127.0.0.1:9") == "OK"
    with pytest.raises(ww.Unavailable, match="still lacks 'b'"):
        mx.pull(client, "v", timeout=0.05)
    mx.offer(connect().publish("m", "own", state(1)), "v", slot="b")
    with pytest.raises(ww.Unavailable, match=r"1 of the 2 slots.*'a': t at 127.0.0.1:9"):
        mx.pull(client, "v", timeout=0.3)
    assert not calls.Survey().versions[0].leases
    assert r.create(calls, "stored", **r.STORED) == "OK"
    with pytest.raises(ww.InvalidInput, match="object storage"):
        mx.pull(client, "stored")
    with pytest.raises(ww.NotFound, match=IDENTITY.source_id):
        mx.pull(client, IDENTITY, timeout=0.05)
    with ww.serve() as plain, pytest.raises(ww.Unavailable, match="weightwire serve"):
        mx.pull(connect(plain.address), "v")


def test_a_pull_waits_for_its_source(connect):
    with ThreadPoolExecutor(2) as pool:
        pulls = [pool.submit(mx.pull, connect(), source) for source in ("v", IDENTITY)]
        holding = connect().publish("m", "own", state(1))
        mx.offer(holding, "v", create=True), as_replica(holding, IDENTITY)
        assert [sha256_of(pull.result().tensors) for pull in pulls] == 2 * [sha256_of(state(1))]


@pytest.mark.parametrize("device", DEVICES)
def test_a_replica_must_have_the_rank_and_suit_the_device(connect, device, monkeypatch):
    quantized = mx.Identity("m", dtype="float16", quantization="fp8")
    holding = connect().publish("m", "own", mx.tensors(Net(1).to(device)))
    monkeypatch.setattr("weightwire.modelexpress.offering.replica.accelerator_of", lambda _: "xpu")
    as_replica(holding, IDENTITY, rank=1), as_replica(holding, quantized)
    with pytest.raises(ww.NotFound, match="rank 0"):
        mx.pull(connect(), IDENTITY, timeout=0)
    mx.pull(connect(), IDENTITY, net := Net(2).to(device), rank=1)
    assert sha256_of(net.cpu().state_dict()) == sha256_of(Net(1).state_dict())
    with pytest.raises(ww.LayoutMismatch, match="'xpu'"):
        mx.pull(connect(), quantized, Net(2).to(device))


def test_a_long_read_of_a_replica_takes_lease_after_lease(connect, monkeypatch):
    monkeypatch.setattr(leases, "READ_LEASE_SECONDS", 0.3)
    offering, seen = as_replica(connect().publish("m", "own", state(1)), IDENTITY), set()

    def outlast_some():
        eventually(lambda: seen.update(offering._offering._leases.copy()) or len(seen) > 4)

    with after_first_piece(outlast_some):
        holding = mx.pull(connect(buffer_bytes="1MiB"), IDENTITY)
    assert sha256_of(holding.tensors) == sha256_of(state(1)) and offering._offering.readers == 0


@pytest.mark.parametrize("central", [False, True])
def test_a_replica_that_stopped_waiting_for_us_fails_the_pull(connect, central):
    """Its memory can still be read, as a stock one's can while it takes new weights."""
    offering = as_replica(connect().publish("m", "own", state(1)), IDENTITY, central=central)
    with (
        after_first_piece(
            lambda: (offering._offering.withdraw(), offering._offering._leases.clear())
        ),
        pytest.raises(ww.TransferFailed, match="may have changed meanwhile"),
    ):
        mx.pull(client := connect(buffer_bytes="1MiB"), IDENTITY)
    assert not client._node._offers


def test_a_replica_that_came_back_in_mid_pull_fails_it(connect):
    offering = as_replica(connect().publish("m", "own", state(1)), IDENTITY, central=True)
    with (
        after_first_piece(lambda: offering._offering._announce(20)),
        pytest.raises(ww.TransferFailed, match="may have changed meanwhile"),
    ):
        mx.pull(connect(buffer_bytes="1MiB"), IDENTITY)


def test_a_process_does_not_pull_from_the_memory_that_it_fills(connect):
    client, net = connect(), Net(1)
    holding = client.publish("m", "own", tensors := mx.tensors(net))
    as_replica(holding, IDENTITY), mx.offer(holding, "v", create=True)
    with pytest.raises(ww.NotFound, match="No other"):
        mx.pull(client, IDENTITY, net, timeout=0)
    with pytest.raises(ww.Unavailable, match="would overwrite"):
        mx.pull(client, "v", tensors)


def test_bad_arguments(connect):
    client = connect()
    for message, call in {
        "Identity or a version's uid": lambda: mx.pull(client, {"model_name": "m"}),
        "Expected the Client": lambda: mx.pull("v", Net(1)),
        "Only an Identity takes `rank`": lambda: mx.pull(client, "v", rank=0),
        "Only a version's uid takes `cast`": lambda: mx.pull(client, IDENTITY, cast=True),
        "`rank` must be": lambda: mx.pull(client, IDENTITY, rank=-1),
        "service 'a b' is invalid": lambda: mx.pull(client, IDENTITY, service="a b"),
        "as plain tensors": lambda: mx.pull(client, IDENTITY, {"w": sharding.part(torch.ones(2))}),
        "whole storage": lambda: mx.pull(client, IDENTITY, {"w": torch.ones(4, 8)[:, :4]}),
        "meta device": lambda: mx.pull(client, IDENTITY, Net(1).to("meta")),
        "model_name": lambda: mx.Identity(""),
        "backend_framework": lambda: mx.Identity("m", backend_framework="tgi"),
        "tensor_parallel_size": lambda: mx.Identity("m", tensor_parallel_size=-1),
        "extra_parameters": lambda: mx.Identity("m", extra_parameters={"step": 1}),
    }.items():
        with pytest.raises(ww.InvalidInput, match=message):
            call()
    heron = mx.Identity("ACME/heron-8b", "0.7.0", "vLLM", 2, 1, 1, torch.bfloat16)
    assert heron.source_id == "ae49e314d567f52e"
    assert mx.Identity("m", dtype=None, quantization=None).source_id == mx.Identity("m").source_id
