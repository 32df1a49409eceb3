"""`P2pService`, through a bare gRPC client."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.modelexpress.support.servers import embedded, stored
from weightwire.coordinator.stores.sqlite import SqliteStore
from weightwire.modelexpress.protocol import p2p_pb2 as pb

UNKNOWN, INITIALIZING, READY, STALE = range(4)
HERON = {
    "mx_version": "0.7.0",
    "model_name": "acme/heron-8b",
    "backend_framework": 1,
    "tensor_parallel_size": 2,
    "pipeline_parallel_size": 1,
    "expert_parallel_size": 1,
    "dtype": "bfloat16",
}
EXTRAS = {"role": "second", "Role": "FIRST", "Zed": "1", "alpha": ""}
CACHE = {
    "mx_source_type": 4,
    "backend_framework": 2,
    "backend_framework_version": "0.5.3",
    "torch_version": "2.9.0+CU128",
    "cuda_version": "12.8",
    "triton_version": "3.5.0",
    "gpu_arch": "SM90",
    "compile_config_digest": "AB12",
}
M = "cfe71ebe7cba7d9a"
TENSORS = [pb.TensorDescriptor(name="w", addr=2**63 + 8, size=4, dtype="torch.float32")]


def publish(calls, worker_id="w", identity=(), **worker):
    identity = {"model_name": "m", **dict(identity)}
    reply = calls.PublishMetadata(identity=identity, worker_id=worker_id, worker=worker)
    assert reply.success and reply.worker_id == worker_id
    return reply.mx_source_id


def beat(calls, worker_id="w", source=M, status=READY, **more):
    return calls.UpdateStatus(
        mx_source_id=source, worker_id=worker_id, status=status, **more
    ).success


def listed(calls, **filters):
    return [ref.worker_id for ref in calls.ListSources(**filters).instances]


def metadata(calls, worker_id="w", source=M):
    return calls.GetMetadata(mx_source_id=source, worker_id=worker_id)


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        ({}, M),
        (HERON, "ae49e314d567f52e"),
        (HERON | {"model_name": "ACME/Heron-8B", "dtype": "BFloat16"}, "ae49e314d567f52e"),
        (
            {"quantization": "FP8", "revision": "Step-42", "extra_parameters": EXTRAS},
            "aa9ac70b8944e98f",
        ),
        (CACHE, "c7e0a73932aac148"),
        ({"model_name": 'Org/MODÈLE-"x"😀'}, "e1dc8bb3fa87b035"),
    ],
)
def test_source_ids(calls, identity, expected):
    assert publish(calls, identity=identity) == expected
    assert listed(calls, identity={"model_name": "m", **identity}) == ["w"]


def test_publishing_replaces_one_rank_and_keeps_status_and_time_as_sent(calls, clock):
    publish(calls, worker_rank=3, accelerator="old")
    publish(calls, worker_rank=10, accelerator="other rank")
    assert (metadata(calls).worker.status, metadata(calls).worker.updated_at) == (UNKNOWN, 0)
    publish(calls, worker_rank=3, accelerator="new", status=READY, updated_at=clock.ms - 5)
    worker = metadata(calls).worker
    assert (worker.accelerator, worker.status, worker.updated_at) == ("new", READY, clock.ms - 5)
    assert [ref.worker_rank for ref in calls.ListSources().instances] == [3]
    assert listed(calls, worker_rank_filter=10) == ["w"]


def test_metadata_has_any_status_the_original_case_and_the_ids(calls):
    identity = HERON | {"model_name": "ACME/Heron-8B"}
    source = publish(calls, identity=identity, status=STALE, transfer_engine_session_id="s")
    reply = metadata(calls, source=source)
    assert reply.found and reply.identity == pb.SourceIdentity(**identity)
    assert (reply.mx_source_id, reply.worker_id) == (source, "w")
    assert reply.worker.transfer_engine_session_id == "s"
    for ids in (source, "nobody"), ("nothing", "w"), (source, ""), ("", ""):
        reply = metadata(calls, ids[1], ids[0])
        assert not reply.found and (reply.mx_source_id, reply.worker_id) == ids


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"tensors": TENSORS}, TENSORS),
        ({"tensor_source": {"tensors": TENSORS}}, TENSORS),
        ({"tensors": [{"name": "loses"}], "tensor_source": {"tensors": TENSORS}}, TENSORS),
        ({"tensors": TENSORS, "tensor_source": {}}, []),
        ({}, []),
        ({"tensors": TENSORS, "artifact_source": {"artifact_id": "a"}}, None),
    ],
)
def test_both_lists_of_tensors_come_back_or_an_artifact_alone(calls, sent, expected):
    publish(calls, **sent)
    worker = metadata(calls).worker
    assert list(worker.tensors) == list(worker.tensor_source.tensors) == (expected or [])
    payload = "artifact_source" if expected is None else "tensor_source"
    assert worker.WhichOneof("source_payload") == payload


def test_any_status_may_follow_any_and_is_stamped_by_the_server(calls, clock):
    publish(calls)
    for status in READY, STALE, READY, UNKNOWN, STALE, INITIALIZING, READY:
        clock.advance(1)
        assert beat(calls, status=status)
        worker = metadata(calls).worker
        assert (worker.status, worker.updated_at) == (status, clock.ms)


def test_what_cannot_be_done_is_a_reply_that_says_so_and_changes_nothing(tmp_path):
    with embedded(store=f"sqlite://{tmp_path}/db") as calls:
        publish(calls)
        before, whole = stored(tmp_path / "db"), {"identity": HERON, "worker_id": "x", "worker": {}}
        for fault in (
            {"identity": None},
            {"identity": {"dtype": "float16"}},
            {"worker_id": ""},
            {"worker": None},
            {"worker_id": "x" * 5000},
            {"worker": {"topology": {"rack": "r" * 70_000}}},
        ):
            reply = calls.PublishMetadata(**whole | fault)
            assert not reply.success and reply.message and not reply.mx_source_id
        for fault in (
            {"source": ""},
            {"worker_id": ""},
            {"status": 9},
            {"source": "0" * 16},
            {"worker_id": "nobody"},
            {"worker_rank": 1},
        ):
            assert not beat(calls, **fault)
        assert stored(tmp_path / "db") == before


def test_filters_are_all_applied_and_the_newest_comes_first(calls, clock):
    for worker_id, identity, rank, status in (
        ("a", {"extra_parameters": {"training_step": "5", "version": "99"}}, 0, READY),
        ("b", {"extra_parameters": {"version": "7"}}, 1, READY),
        ("c", {"extra_parameters": {"training_step": "soon"}}, 0, INITIALIZING),
        ("d", {"model_name": "M"}, 0, READY),
        ("e", {"model_name": "m/other"}, 1, STALE),
    ):
        clock.advance(1)
        source = publish(calls, worker_id, identity, worker_rank=rank)
        assert beat(calls, worker_id, source, status, worker_rank=rank)
    for filters, expected in (
        ({}, "edcba"),
        ({"identity": {"dtype": "ignored with no name"}}, "edcba"),
        ({"identity": {"model_name": "m"}}, "d"),
        ({"model_name_filter": "m"}, "cba"),
        ({"model_name_filter": ""}, ""),
        ({"identity": {"model_name": "m"}, "model_name_filter": "m"}, ""),
        ({"status_filter": READY}, "dba"),
        ({"status_filter": UNKNOWN}, ""),
        ({"worker_rank_filter": 0}, "dca"),
        ({"min_training_step": 0}, "ba"),
        ({"min_training_step": 7}, "b"),
        ({"min_updated_at": clock.ms - 1000}, "ed"),
        ({"status_filter": READY, "worker_rank_filter": 0, "model_name_filter": "m"}, "a"),
        ({"limit": 2}, "ed"),
        ({"limit": 0}, "edcba"),
    ):
        assert "".join(listed(calls, **filters)) == expected, filters


def test_a_limit_counts_only_the_fresh(calls, clock):
    publish(calls, "skewed", status=READY, updated_at=clock.ms + 10**9)
    publish(calls, "never stamped", status=READY)
    assert listed(calls, status_filter=READY) == ["skewed"]
    clock.advance(91)
    publish(calls, "old", status=READY, updated_at=clock.ms - 90_001)
    publish(calls, "fresh", status=READY, updated_at=clock.ms - 90_000)
    assert listed(calls, status_filter=READY, limit=1) == ["fresh"]


def test_a_ref_has_what_was_published_and_the_last_load(calls):
    extras = {"training_step": str(2**64 - 1), "layout_signature": "tp2"}
    place = {"zone": "z", "rack": "r"}
    source = publish(calls, "w", {"extra_parameters": extras}, accelerator="xpu", topology=place)
    (ref,) = calls.ListSources().instances
    assert (ref.training_step, ref.layout_signature) == (2**64 - 1, "tp2")
    assert (ref.accelerator, dict(ref.topology)) == ("xpu", place)
    assert not ref.HasField("source_load")
    for sent, expected in (0.5, 0.5), (0.0, 0.0), (None, None), (math.nan, None):
        beat(calls, source=source, source_load=sent)
        (ref,) = calls.ListSources().instances
        assert (ref.source_load if ref.HasField("source_load") else None) == expected
    for step in "-1", str(2**64), "1.5", "٣", "":
        identity = {
            "model_name": "n",
            "extra_parameters": {"version": step, "layout_signature": ""},
        }
        publish(calls, identity=identity)
        (ref,) = calls.ListSources(identity=identity).instances
        assert not ref.HasField("training_step") and not ref.HasField("layout_signature")


@pytest.mark.parametrize("status", [UNKNOWN, INITIALIZING, READY])
def test_a_silent_source_turns_stale_and_then_leaves_nothing(clock, tmp_path, status):
    """UNKNOWN is one that died before its first heartbeat."""
    with embedded(store=f"sqlite://{tmp_path}/db") as calls:
        publish(calls, status=status)
        clock.advance(90)
        assert metadata(calls).worker.status == status
        restamped = clock.ms
        clock.advance(3599)
        worker = metadata(calls).worker
        assert (worker.status, worker.updated_at) == (STALE, restamped)
        assert listed(calls, status_filter=STALE) == ["w"]
        clock.advance(2)
        assert not metadata(calls).found and not listed(calls) and not beat(calls)
        clock.advance(3700)
        assert not stored(tmp_path / "db", clock.ms)


def test_a_heartbeat_always_wins_and_keeps_everything_alive(calls, clock):
    publish(calls, nixl_metadata=b"blob")
    for _ in range(12):
        clock.advance(3000)
        assert listed(calls, status_filter=STALE) == ["w"]
        assert beat(calls)
        assert listed(calls, status_filter=READY, model_name_filter="m") == ["w"]
        assert metadata(calls).worker.nixl_metadata == b"blob"
    assert beat(calls, status=STALE)
    clock.advance(3601)
    assert not listed(calls)


def test_a_list_reads_only_what_may_match(calls, monkeypatch):
    for number in range(50):
        publish(calls, f"w{number}", {"model_name": "m" if number < 3 else "other"})
    read, real = [], SqliteStore.list
    monkeypatch.setattr(SqliteStore, "list", lambda *a: read.extend(found := real(*a)) or found)
    assert len(listed(calls, identity={"model_name": "m"})) == len(read) == 3
    assert len(listed(calls, model_name_filter="m")) == 3 and len(read) == 7


def test_two_coordinators_always_have_the_metadata_while_it_is_replaced(tmp_path):
    store = f"sqlite://{tmp_path}/db"
    with embedded(store=store) as one, embedded(store=store) as other:
        publish(one, nixl_metadata=b"0", accelerator="0")

        def churn(calls):
            for number in range(40):
                publish(calls, nixl_metadata=b"%d" % number, accelerator=str(number))
                assert beat(calls)
                reply = metadata(calls)
                assert (
                    reply.found and reply.worker.nixl_metadata.decode() == reply.worker.accelerator
                )

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, [one, other] * 2))
        assert sum("/bodies/" in key for key in stored(tmp_path / "db")) == 1
