"""Short ways to call `RefitService`. Each gives the name of the status that it ended with."""

from tests.modelexpress.support.servers import code_of

TRAINER, GENERATOR = 1, 2
FULL, DELTA, CHECKPOINT = 1, 2, 3
STAGING, READY, RELEASING = 1, 2, 3
OK, BAD, ABSENT = "OK", "INVALID_ARGUMENT", "NOT_FOUND"
NOT_NOW, TAKEN = "FAILED_PRECONDITION", "ALREADY_EXISTS"
STORED = {"object_storage": {"uri": "s3://b/k", "storage_type": 1}, "expected_source_slots": []}


def register(calls, worker_id, role=TRAINER, model="m", ttl=90):
    worker = {"worker_id": worker_id, "role": role, "model_name": model}
    return code_of(calls.RegisterWorker, worker=worker, ttl_seconds=ttl)


def creation(uid="v", **changes):
    usual = {"model_name": "m", "idempotency_key": uid or "key", "uid": uid, "state": STAGING}
    return usual | {"payload_format": FULL, "expected_source_slots": ["a", "b"]} | changes


def create(calls, uid="v", **changes):
    return code_of(calls.CreateWeightVersion, **creation(uid, **changes))


def fill(calls, slot, worker_id="t", uid="v", **changes):
    shard = {"version_id": uid, "source_slot_id": slot, "worker_id": worker_id}
    shard |= {"manifest_digest": "d", "manifest_endpoint": "h:1"} | changes
    return code_of(calls.CreateWeightVersionShard, shard=shard)


def vacate(calls, slot, worker_id="t", uid="v"):
    ids = {"version_id": uid, "source_slot_id": slot, "worker_id": worker_id}
    return code_of(calls.DeleteWeightVersionShard, **ids)


def lease(calls, worker_id="g", uid="v", ttl=90):
    return code_of(calls.RegisterVersionLease, version_id=uid, worker_id=worker_id, ttl_seconds=ttl)


def move(calls, state, uid="v"):
    return code_of(calls.UpdateWeightVersionState, uid=uid, state=state)


def delete(calls, uid="v"):
    return code_of(calls.DeleteWeightVersion, uid=uid)


def state_of(calls, uid="v"):
    return calls.GetWeightVersion(uid=uid).version.state


def ready(calls, uid="v"):
    """With the trainer `t` in both slots, and the generator `g` registered."""
    steps = register(calls, "t"), register(calls, "g", GENERATOR), create(calls, uid)
    assert {*steps, fill(calls, "a", uid=uid), fill(calls, "b", uid=uid)} == {OK}
