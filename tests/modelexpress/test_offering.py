"""`offer`, as a bare gRPC client sees it."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.modelexpress.support import refitting as r
from tests.modelexpress.support.offers import as_replica
from tests.modelexpress.support.servers import Calls, Served, code_of
from tests.modelexpress.support.weights import Net, state
from tests.support.commands import run
from tests.support.waiting import eventually, free_port
from weightwire.addresses import parse_address
from weightwire.fabric.load import LoadSampler
from weightwire.integrations import modelexpress as mx
from weightwire.modelexpress.protocol.services import REFIT_WORKER, WORKER
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_exchange import fetch_metadata

READY, STALE = 2, 3
IDENTITY = mx.Identity("m")
SOURCE = {"mx_source_id": IDENTITY.source_id}


def desk_of(offering):
    return Calls(offering.address, [WORKER, REFIT_WORKER])


def listing(calls):
    (only,) = calls.Survey().sources
    return only


def test_the_worker_service(connect):
    holding = connect(stall_timeout=1).publish("m", "1", state(1))
    offering = as_replica(holding, IDENTITY, rank=3)
    with desk_of(offering) as desk:
        for call in desk.GetTensorManifest, desk.PrepareTensorRead:
            assert code_of(call) == "INVALID_ARGUMENT"
            assert code_of(call, mx_source_id="0" * 16) == "FAILED_PRECONDITION"
            assert code_of(call, **SOURCE, worker_id="other") == "FAILED_PRECONDITION"
        assert offering._offering.readers == 0
        granted = desk.PrepareTensorRead(**SOURCE, worker_id=offering.worker_id)
        manifest = desk.GetTensorManifest(**SOURCE)
        assert granted.manifest == manifest and (manifest.worker_rank, manifest.accelerator) == (
            3,
            "cpu",
        )
        assert {t.name: (t.addr, t.size, t.dtype) for t in manifest.tensors} == {
            name: (t.data_ptr(), t.nbytes, "torch.bfloat16") for name, t in holding.tensors.items()
        }
        assert manifest.agent_name.encode() in fetch_metadata(manifest.metadata_endpoint, 5)
        assert code_of(desk.GetArtifactManifestHeader, **SOURCE) == "NOT_FOUND"
        assert code_of(desk.GetWeightVersionShardManifest, version_id="v") == "NOT_FOUND"

        offering._offering.withdraw()
        assert code_of(desk.GetTensorManifest, **SOURCE) == "UNAVAILABLE"
        assert code_of(desk.PrepareTensorRead, **SOURCE) == "UNAVAILABLE"
        ends = [code_of(desk.ReleaseTensorRead, **SOURCE, lease_id=granted.lease_id) for _ in "12"]
        assert ends == ["OK", "NOT_FOUND"]
        assert code_of(desk.ReleaseTensorRead, **SOURCE) == "INVALID_ARGUMENT"
    offering.release()
    with pytest.raises(LinkError, match="cannot be dialled"):
        fetch_metadata(manifest.metadata_endpoint, 5)
    assert connect().pull("m", "1").report.checked, "its holding should go on"


def test_a_stuck_reader_delays_release_only_by_its_timeout(connect):
    holding = connect().publish("m", "1", state(1))
    with desk_of(as_replica(holding, IDENTITY)) as desk:
        lease_id = desk.PrepareTensorRead(**SOURCE).lease_id
        holding.release(timeout=0.05)
        assert code_of(desk.ReleaseTensorRead, **SOURCE, lease_id=lease_id) == "UNAVAILABLE"


def test_it_heartbeats_its_load_and_place(connect, calls, monkeypatch):
    monkeypatch.setattr(LoadSampler, "sample", lambda _: 0.75)
    as_replica(connect(lease=0.4, topology="rack=r3").publish("m", "1", state(1)), IDENTITY)
    first = listing(calls)
    assert (first.status, dict(first.ref.topology)) == (READY, {"rack": "r3"})
    eventually(lambda: listing(calls).ref.updated_at > first.ref.updated_at)
    eventually(lambda: listing(calls).ref.source_load == 0.75)


@pytest.mark.parametrize("ending", ["release", "close", "overwrite", "drain", "free"])
def test_it_turns_stale_with_its_holding(connect, calls, ending):
    client = connect(name="holder", lease=0.4)
    holding = client.publish("m", "1", tensors := state(1))
    as_replica(holding, IDENTITY)
    if ending == "overwrite":
        connect().publish("m", "2", state(2))
        client.pull("m", "2", tensors)
    elif ending == "drain":
        assert run("drain", "holder", "--server", calls.address).returncode == 0
    elif ending == "free":
        tensors["norm"].untyped_storage().resize_(0)
        eventually(lambda: listing(calls).status == STALE)
    else:
        holding.release() if ending == "release" else client.close()
    assert listing(calls).status == STALE


def test_it_turns_stale_at_exit_and_takes_its_ports_from_the_stock_variables(calls):
    script = """if True:
        import torch, weightwire as ww
        from weightwire.integrations import modelexpress as mx
        holding = ww.connect().publish("m", "1", {"w": torch.ones(3)})
        mx.offer(holding, mx.Identity("m"), model=holding.tensors)
        mx.offer(holding, "v", create=True)
    """
    ports = {"MX_WORKER_GRPC_PORT": str(free_port()), "MX_METADATA_PORT": str(free_port())}
    env = os.environ | ports | {"MX_SERVER_ADDRESS": calls.address}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, b"")
    worker = calls.GetMetadata(**SOURCE, worker_id=listing(calls).ref.worker_id).worker
    endpoints = [worker.worker_grpc_endpoint, worker.metadata_endpoint]
    assert worker.status == STALE and endpoints == [f"127.0.0.1:{p}" for p in ports.values()]
    assert r.state_of(calls) == r.RELEASING and not calls.Survey().versions[0].shards


def test_a_trainer_brings_its_version_back_to_a_coordinator_that_lost_it(connect):
    with Served() as served:
        holding = (client := connect(served.address, lease=0.4)).publish("m", "1", state(1))
        mx.offer(holding, "v", create=True)
        served.restart()
        assert mx.pull(connect(served.address), "v").tensors["norm"].equal(state(1)["norm"])
        holding.release()
        assert not client._node.nixl._lent, "a reader whose lease was lost could go on reading"


def test_a_leased_version_is_cut_off_at_the_timeout_and_its_agent_never_used_again(connect, calls):
    client, tensors, names = connect(), state(1), []
    assert r.register(calls, "g", r.GENERATOR) == "OK"
    for uid in "12":
        holding = client.publish("m", uid, tensors)
        names.append(
            json.loads(mx.offer(holding, uid, create=True)._offering.manifest().manifest)[
                "agent_name"
            ]
        )
        assert r.lease(calls, uid=uid) == "OK"
        holding.release(timeout=0.05)
    assert names[0] != names[1]


def test_another_run_neither_completes_nor_refills_a_version(connect, calls):
    def offer(rank, run):
        own = {f"w{rank}": torch.ones(2)}
        mx.offer(
            connect().publish("m", run, own, rank=rank, world_size=2, run=run), "v", create=True
        )

    offer(0, "old")
    with pytest.raises(ww.Conflict, match="Another run"):
        offer(1, "new")
    assert r.state_of(calls) == r.STAGING
    mx.offer(connect().publish("m", "1", state(1)), "alone", create=True)
    with pytest.raises(ww.Conflict, match="Another run"):
        mx.offer(connect().publish("m", "2", state(2)), "alone", create=True)


def test_digests_are_given_only_for_the_bytes_that_were_published(connect):
    holding = connect().publish("m", "1", tensors := state(1))
    tensors["cube"] += 1
    with pytest.raises(ww.Conflict, match="'cube' has changed"):
        mx.offer(holding, "v", create=True, digests=True)


@pytest.mark.parametrize("together", [False, True])
def test_the_last_worker_of_a_slot_deletes_the_version(connect, calls, together):
    assert r.create(calls, expected_source_slots=["a"]) == "OK"
    both = [mx.offer(connect().publish("m", "1", state(1)), "v", slot="a") for _ in "12"]
    with ThreadPoolExecutor(2 if together else 1) as pool:
        list(pool.map(mx.Offering.release, both))
    assert r.state_of(calls) == r.RELEASING


def test_what_cannot_be_offered_says_why_and_leaves_nothing(connect, calls, tmp_path):
    client = connect()
    good = client.publish("m", "good", state(1))
    gapped = client.publish("m", "gapped", {"w": torch.ones(4, 4)[:, :2]})
    module, like = client.publish("m", "module", Net(1), copy=True), {"model": state(1)}
    cast = client.publish("m", "cast", state(1), dtype=torch.float16)
    halves = [ww.Shard(torch.ones(1), [at], [2]) for at in range(2)]
    several = client.publish("m", "several", {"w": halves})
    (tmp_path / "file").write_text("text")
    files, unserved = (
        client.publish("m", "files", tmp_path),
        connect().pull("m", "good", serve=False),
    )
    assert r.create(calls) == r.create(calls, "other", model_name="other") == "OK"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for kind, message, holding, target, options in (
            (ww.InvalidInput, "pass the `model`", good, IDENTITY, {}),
            (ww.InvalidInput, "without 'w.__storage'", gapped, IDENTITY, {"model": gapped.tensors}),
            (ww.InvalidInput, "'packed.__storage', 'scale'", module, IDENTITY, {"model": Net(1)}),
            (ww.InvalidInput, "without 'wide'", cast, IDENTITY, like),
            (ww.InvalidInput, "copy=True", gapped, "v", {"slot": "a"}),
            (ww.InvalidInput, "without 'w'", several, IDENTITY, {"model": {"w": torch.ones(2)}}),
            (ww.InvalidInput, "files", files, IDENTITY, like),
            (ww.InvalidInput, "serve=True", unserved, IDENTITY, {}),
            (ww.InvalidInput, "Holding", state(1), IDENTITY, {}),
            (ww.InvalidInput, "another `port`", good, IDENTITY, like | {"port": port}),
            (
                ww.InvalidInput,
                "another `metadata_port`",
                good,
                IDENTITY,
                like | {"metadata_port": port},
            ),
            (
                ww.InvalidInput,
                "needs a server",
                good,
                IDENTITY,
                {"central": True, "serverless": True},
            ),
            (ww.InvalidInput, "takes `slot`", good, IDENTITY, {"slot": "a"}),
            (ww.InvalidInput, "takes `central`", good, "v", {"central": True}),
            (ww.InvalidInput, "no slot 'publisher:global-rank:0'", good, "v", {}),
            (ww.NotFound, "create=True", good, "unknown", {}),
            (ww.Conflict, "Another run", good, "v", {"create": True}),
            (ww.Conflict, "is of 'other'", good, "other", {"slot": "a"}),
        ):
            with pytest.raises(kind, match=message):
                mx.offer(holding, target, **options)
    survey = calls.Survey()
    assert not survey.sources and not client._node.nixl._lent
    assert [(v.version.state, len(v.shards)) for v in survey.versions] == 2 * [(r.STAGING, 0)]


def test_the_metadata_port_only_hands_out(connect):
    with desk_of(as_replica(connect().publish("m", "1", state(1)), IDENTITY)) as desk:
        granted = desk.PrepareTensorRead(**SOURCE)
        desk.ReleaseTensorRead(**SOURCE, lease_id=granted.lease_id)
    endpoint = granted.manifest.metadata_endpoint
    for message in (13).to_bytes(8, "little") + b"NIXLCOMM:LOAD", b"GET / HTTP/1.1\r\n\r\n":
        with socket.create_connection(parse_address(endpoint), 20) as sock:
            sock.sendall(message)
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
    assert fetch_metadata(endpoint, 5)
