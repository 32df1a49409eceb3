"""`RefitService`, through a bare gRPC client."""

import hashlib
import itertools
import re

from tests.modelexpress.support.refitting import (
    ABSENT,
    BAD,
    CHECKPOINT,
    DELTA,
    GENERATOR,
    NOT_NOW,
    OK,
    READY,
    RELEASING,
    STAGING,
    STORED,
    TAKEN,
    create,
    creation,
    delete,
    fill,
    lease,
    move,
    ready,
    register,
    state_of,
    vacate,
)
from tests.modelexpress.support.servers import code_of, embedded, stored


def lease_id(worker_id, uid="v"):
    return hashlib.sha256(f"{uid}\0{worker_id}".encode()).hexdigest()[:8]


def at(uri, kind=1):
    return STORED | {"object_storage": {"uri": uri, "storage_type": kind}}


def test_a_worker_is_renewed_and_keeps_its_role_and_model_while_it_lives(calls, clock):
    worker = {"worker_id": "w", "role": 1, "model_name": "m", "expires_at_unix_ms": 5}
    for _ in range(2):
        clock.advance(9)
        reply = calls.RegisterWorker(worker=worker, ttl_seconds=10)
        assert reply.worker.expires_at_unix_ms == clock.ms + 10_000
    clock.advance(9)
    assert register(calls, "w", GENERATOR) == register(calls, "w", model="other") == TAKEN
    clock.advance(2)
    assert register(calls, "w", GENERATOR, "other") == OK


def test_a_malformed_request_is_refused_before_all_else_and_changes_nothing(tmp_path):
    with embedded(store=f"sqlite://{tmp_path}/db") as calls:
        ready(calls)
        assert create(calls, "new") == OK
        before, end = stored(tmp_path / "db"), calls.DeleteVersionLease
        codes = [
            *(register(calls, name) for name in ("", " ", "x" * 5000)),
            *(register(calls, "x", **f) for f in ({"role": 0}, {"role": 7}, {"model": ""})),
            register(calls, "x", ttl=0),
            code_of(calls.RegisterWorker, ttl_seconds=1),
            *(
                create(calls, "x", **fault)
                for fault in (
                    {"model_name": " "},
                    {"idempotency_key": ""},
                    {"payload_format": 0},
                    {"payload_format": 9},
                    {"state": 0},
                    {"state": READY},
                    {"state": RELEASING},
                    {"base_version_id": "v"},
                    {"payload_format": DELTA},
                    {"payload_format": DELTA, "base_version_id": ""},
                    {"payload_format": CHECKPOINT},
                    {"expected_source_slots": []},
                    {"expected_source_slots": ["a", "a"]},
                    {"expected_source_slots": ["a", " "]},
                    STORED | {"expected_source_slots": ["a"]},
                    STORED | {"state": RELEASING},
                    *(at("s3://b/k", kind) for kind in (0, 2, 3)),
                    *(at(uri) for uri in ("", "gs://b/k", "s3://b", "s3://b/", "s3:///k")),
                    *(at(uri) for uri in ("s3://b//k", "s3://b/k?x", "s3://b/k#x")),
                    {"payload_format": DELTA, "base_version_id": "unknown", "state": READY},
                )
            ),
            create(calls, ""),
            code_of(calls.GetWeightVersion),
            code_of(calls.ListWeightVersionShards),
            delete(calls, " "),
            *(move(calls, state, uid) for state, uid in ((0, "v"), (9, "v"), (READY, ""))),
            code_of(calls.CreateWeightVersionShard),
            *(fill(calls, *ids) for ids in (("",), ("a", ""), ("a", "t", ""), ("c", "t", "new"))),
            fill(calls, "a", uid="unknown", manifest_digest=""),
            fill(calls, "a", uid="new", manifest_endpoint=""),
            *(vacate(calls, *ids) for ids in (("",), ("a", ""), ("a", "t", ""))),
            *(lease(calls, *ids) for ids in (("",), ("g", ""), ("g", "v", 0))),
            code_of(end, version_id="v", worker_id="g"),
            code_of(end, version_id="v", lease_id="1"),
            code_of(end, lease_id="1", worker_id="g"),
        ]
        assert codes == [BAD] * len(codes)
        assert create(calls, "v", idempotency_key="other") == create(calls, "v", **STORED) == TAKEN
        assert stored(tmp_path / "db") == before


def test_a_version_comes_back_as_it_was_made(calls, clock):
    made = calls.CreateWeightVersion(**creation(None, expected_source_slots=["z", "a"])).version
    assert re.fullmatch("[0-9a-f]{8}", made.uid) and made.created_at_unix_ms == clock.ms
    assert (made.state, made.expected_source_slots, made.layout_signature) == (
        STAGING,
        ["z", "a"],
        "",
    )
    assert not made.HasField("base_version_id") and not made.HasField("object_storage")
    assert calls.GetWeightVersion(uid=made.uid).version == made
    unknown = code_of(calls.GetWeightVersion, uid="x"), move(calls, READY, "x"), delete(calls, "x")
    assert {*unknown, code_of(calls.ListWeightVersionShards, version_id="x")} == {ABSENT}


def test_a_delta_needs_a_ready_base_of_its_model_even_to_be_repeated(calls):
    delta = STORED | {"payload_format": DELTA, "base_version_id": "base"}
    assert create(calls, **delta) == ABSENT
    assert create(calls, "base", **STORED, payload_format=CHECKPOINT) == OK
    assert create(calls, **delta) == NOT_NOW
    assert move(calls, READY, "base") == OK
    assert create(calls, **delta, model_name="other") == NOT_NOW
    assert create(calls, **delta, state=READY) == OK
    assert delete(calls, "base") == OK and state_of(calls) == READY
    assert create(calls, **delta, state=READY) == NOT_NOW


def test_a_key_replays_the_current_version_only_for_the_same_request(calls):
    ready(calls)
    for uid in "v", None:
        again = calls.CreateWeightVersion(**creation(uid, idempotency_key="v")).version
        assert (again.uid, again.state) == ("v", READY)
    assert create(calls, "w", idempotency_key="v") == TAKEN
    assert create(calls, expected_source_slots=["b", "a"]) == TAKEN
    assert create(calls, payload_format=DELTA, base_version_id="v") == TAKEN
    assert create(calls, "w", idempotency_key="v", model_name="other") == OK
    assert create(calls, "v", model_name="third") == TAKEN

    assert (
        create(calls, "s", **STORED)
        == move(calls, READY, "s")
        == create(calls, "s", **STORED)
        == OK
    )
    assert (
        create(calls, "s", **STORED, state=READY) == create(calls, "s", **at("s3://b/j")) == TAKEN
    )
    assert create(calls, "s", **STORED, payload_format=CHECKPOINT) == TAKEN
    assert create(calls, "d", **STORED, payload_format=DELTA, base_version_id="s") == OK
    assert create(calls, "d", **STORED, payload_format=DELTA, base_version_id="v") == TAKEN


def test_every_change_of_state(calls):
    states = STAGING, READY, RELEASING
    for is_stored, start, end in itertools.product((False, True), states, states):
        uid = f"{is_stored}-{start}-{end}"
        if start == READY and not is_stored:
            ready(calls, uid)
        else:
            assert (
                create(calls, uid, **(STORED if is_stored else {})) == move(calls, start, uid) == OK
            )
        allowed = end in (start, RELEASING) or (is_stored and (start, end) == (STAGING, READY))
        assert move(calls, end, uid) == (OK if allowed else NOT_NOW), uid
        assert state_of(calls, uid) == (end if allowed else start)


def test_filling_slots(calls, clock):
    assert fill(calls, "a") == ABSENT
    assert create(calls) == register(calls, "elsewhere", model="other") == OK
    assert fill(calls, "unexpected") == fill(calls, "a", "elsewhere") == NOT_NOW
    assert register(calls, "t", ttl=10) == register(calls, "g", GENERATOR) == OK
    assert fill(calls, "b") == fill(calls, "b") == fill(calls, "b", "g") == OK
    assert fill(calls, "b", tensor_count=1) == TAKEN and state_of(calls) == STAGING
    shard = calls.ListWeightVersionShards(version_id="v").shards[1]
    shard.source_slot_id = "a"
    reply = calls.CreateWeightVersionShard(shard=shard)
    assert (reply.shard, reply.version.state) == (shard, READY)
    assert fill(calls, "a", "g") == OK

    clock.advance(11)
    assert fill(calls, "a") == NOT_NOW
    shards = calls.ListWeightVersionShards(version_id="v").shards
    assert [s.source_slot_id + s.worker_id for s in shards] == ["ag", "at", "bg", "bt"]
    assert delete(calls) == OK and fill(calls, "unexpected", "g") == NOT_NOW


def test_a_shard_goes_only_after_its_version_and_every_lease(calls, clock):
    ready(calls)
    assert vacate(calls, "a", uid="unknown") == vacate(calls, "a", "g") == ABSENT
    assert vacate(calls, "a") == NOT_NOW
    assert lease(calls, ttl=30) == delete(calls) == delete(calls) == OK
    assert vacate(calls, "a") == NOT_NOW
    clock.advance(30)
    assert [vacate(calls, "a"), vacate(calls, "a")] == [OK, ABSENT]
    clock.advance(61)
    assert vacate(calls, "b") == NOT_NOW
    assert register(calls, "t") == OK
    assert calls.DeleteWeightVersionShard(version_id="v", source_slot_id="b", worker_id="t").deleted


def test_who_may_lease_and_when(calls, clock):
    assert lease(calls) == ABSENT
    ready(calls)
    assert create(calls, "new") == register(calls, "far", GENERATOR, "other") == OK
    assert {lease(calls, who) for who in ("t", "far", "nobody")} == {NOT_NOW}
    assert lease(calls, uid="new") == NOT_NOW
    for _ in "granted", "renewed after the deletion":
        granted = calls.RegisterVersionLease(version_id="v", worker_id="g", ttl_seconds=10).lease
        assert (granted.lease_id, granted.version_id, granted.worker_id) == (
            lease_id("g"),
            "v",
            "g",
        )
        assert granted.expires_at_unix_ms == clock.ms + 10_000
        assert delete(calls) == OK
        clock.advance(9)
    assert register(calls, "late", GENERATOR) == OK and lease(calls, "late") == NOT_NOW
    clock.advance(1)
    assert lease(calls) == NOT_NOW


def test_two_workers_whose_leases_have_one_id(calls):
    seen = {}
    one, other = next(
        (first, name)
        for name in map(str, itertools.count())
        if (first := seen.setdefault(lease_id(name), name)) != name
    )
    ready(calls)
    assert register(calls, one, GENERATOR) == register(calls, other, GENERATOR) == OK
    assert [lease(calls, one), lease(calls, other)] == [OK, TAKEN]


def test_ending_a_lease(calls, clock):
    def end(uid="v"):
        return calls.DeleteVersionLease(
            version_id=uid, lease_id=lease_id("g"), worker_id="g"
        ).deleted

    ready(calls)
    assert lease(calls) == OK
    theirs = {"version_id": "v", "lease_id": lease_id("g"), "worker_id": "t"}
    assert code_of(calls.DeleteVersionLease, **theirs) == NOT_NOW
    assert [end(), end(), end("unknown")] == [True, False, False]
    assert lease(calls, ttl=1) == OK
    clock.advance(1)
    assert not end()


def test_only_released_versions_are_removed_and_never_under_a_lease(clock, tmp_path):
    with embedded(store=f"sqlite://{tmp_path}/db") as calls:
        ready(calls, "kept")
        clock.advance(10 * 365 * 86400)
        assert state_of(calls, "kept") == READY
        kept = stored(tmp_path / "db", clock.ms)
        ready(calls)
        assert lease(calls, ttl=5000) == delete(calls) == OK
        clock.advance(5000 + 3599)
        assert calls.CreateWeightVersion(**creation()).version.state == RELEASING
        clock.advance(2)
        assert stored(tmp_path / "db", clock.ms) == kept
        assert create(calls, expected_source_slots=["again"]) == OK
