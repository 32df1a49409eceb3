"""What a coordinator keeps in SQLite, Redis and Kubernetes, for our clients and stock ones."""

import base64
import json
import os
import random
import shutil
import sqlite3
import struct
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.modelexpress.support import refitting
from tests.modelexpress.support.servers import Calls
from tests.release.recorded.common import FOLDER, MODEL, TOKEN, as_text, blurred, load
from tests.release.recorded.coordinator import NOTE, TOPIC, fleet
from weightwire.cli import status, stock_status
from weightwire.coordinator.server import Coordinator
from weightwire.coordinator.stores.mirrored import values
from weightwire.modelexpress.server import StockServer, keeping
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.settings import Settings
from weightwire.storage.hub.notes import SharedNotes

# Where a store compresses large values, the first stays in its entry and the second goes to parts.
LARGE_NOTES = {
    "small": {"text": "a" * 600},
    "parts": {"text": random.Random(0).randbytes(600).hex()},
}

_STOPPED_CLOCK = SimpleNamespace(time_ns=lambda: 18 * 10**17)  # Stock records have their times.
_STOCK = {"model_name": "heron", "backend_framework": 1, "extra_parameters": {"a": "b"}}


@contextmanager
def coordinator_on(store):
    """Yields the settings of a client."""
    settings = Settings.gather({"store": store, "token": TOKEN})
    with (
        mock.patch.object(keeping, "time", _STOPPED_CLOCK),
        Coordinator("127.0.0.1:0", settings, partial(StockServer, settings)) as coordinator,
    ):
        yield Settings.gather({"server": coordinator.address, "token": TOKEN})


def contents(settings):
    """What a coordinator says of each kind of record."""
    name = pb.Name(model=MODEL, version="step 0")
    with closing(DirectoryClient(settings)) as directory, _stock_calls(settings) as calls:
        versions, notes = directory.list("", 20), SharedNotes(directory, 20)
        claim = pb.Claim(name=versions[0].record.name, stamp=versions[0].record.stamp)
        retired = pb.Record(name=name, content="xxh3:0", stamp=1)
        stock = stock_status.survey(settings, 20)
        source = {"mx_source_id": stock.sources[0].ref.mx_source_id, "worker_id": "replica"}
        return {
            # Seats and loads may end with the coordinator that heard of them.
            "versions": blurred(
                list(map(status.as_json, versions)), optional=("transfers", "load")
            ),
            "content ids": [each.record.content for each in versions],
            "retired": pb.AnnounceReply.Outcome.Name(directory.announce(retired, None, 20).outcome),
            "stamp of the retired": directory.next(MODEL, name.version, 0, 0, 20).after_stamp,
            "has a reader": directory.tally(pb.TallyRequest(claim=claim, count=1), 0).done,
            "note": notes.last(TOPIC) == NOTE,
            "large notes": [notes.last([key, MODEL]) == n for key, n in LARGE_NOTES.items()],
            "stock": stock_status.as_json(stock),
            "stock tensors": [each.name for each in calls.GetMetadata(**source).worker.tensors],
            "stock creation again": refitting.create(calls),
            "stock worker": refitting.lease(calls),
        }


def restore_sqlite(folder):
    """Returns the URL of a copy, in which nothing has expired."""
    path = shutil.copy(FOLDER / "stores/store.sqlite", folder)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE entries SET expires = ?", [time.time() + 3600])
    return f"sqlite://{path}"


def written_now(name, data):
    """An entry says when it was written, and one that is older than its TTL is dropped."""
    is_entry = name.startswith("entry-")
    return data[:24] + struct.pack("<d", time.time()) + data[32:] if is_entry else data


def restore_redis(client, prefix):
    for key, fields in load("stores/redis")["hashes"].items():
        for name, text in fields.items():
            value = bytes.fromhex(text)
            if name.startswith("entry-"):  # After its position and its format.
                value = value[:18] + written_now(name, value[18:])
            client.hset(key.replace("recorded", prefix), name, value)


def restore_kubernetes(kubernetes, url):
    for each in load("stores/kubernetes")["objects"]:
        data = written_now(each["metadata"]["name"], base64.b64decode(each["spec"]["data"]))
        each["spec"]["data"] = base64.b64encode(data).decode()
        kubernetes.request("POST", _entries_at(url), each)


def record(folder):
    import redis

    from tests.support.cluster import run_kubernetes, run_valkey

    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "store")
        with _filled(f"sqlite://{path}") as said, closing(sqlite3.connect(path)) as db:
            db.execute("VACUUM INTO ?", [str(folder / "store.sqlite")])
    (folder / "sqlite.json").write_text(as_text({"contents": said}))

    with run_valkey() as valkey, _filled(valkey.url_with(prefix="recorded")) as said:
        client = redis.Redis("127.0.0.1", valkey.port)
        hashes = {
            key.decode(): {name.decode(): v.hex() for name, v in client.hgetall(key).items()}
            for key in client.scan_iter()
        }
    (folder / "redis.json").write_text(as_text({"contents": said, "hashes": hashes}))

    with run_kubernetes() as kubernetes, mock.patch.dict(os.environ, kubernetes.env):
        with _filled(url := kubernetes.store_url()) as said:
            objects = kubernetes.request("GET", _entries_at(url))["items"]
        for each in objects:
            each["metadata"] = {key: each["metadata"][key] for key in ("name", "labels")}
    (folder / "kubernetes.json").write_text(as_text({"contents": said, "objects": objects}))


@contextmanager
def _filled(store):
    """Yields its `contents`. Values count as large sooner than usual, to keep the files small."""
    with (
        mock.patch.multiple(values, _PLAIN_BYTES=512, _INLINE_BYTES=512, _PART_BYTES=512),
        coordinator_on(store) as settings,
        fleet(str(settings.server), pause=lambda: time.sleep(0.3)),
        closing(DirectoryClient(settings)) as directory,
        _stock_calls(settings) as calls,
    ):
        for key, note in LARGE_NOTES.items():
            SharedNotes(directory, 20).offer([key, MODEL], note)
        worker = {"status": 2, "tensors": [{"name": "w", "size": 4, "dtype": "torch.float32"}]}
        calls.PublishMetadata(identity=_STOCK, worker_id="replica", worker=worker)
        refitting.ready(calls)
        assert refitting.lease(calls) == refitting.OK
        record = directory.list(MODEL, 20)[0].record
        reading = pb.Reading(content=record.content)
        reader = pb.Holder(id="reader", name="reader", nbytes=record.nbytes, reading=reading)
        directory.join(pb.JoinRequest(name=record.name, reader=reader), 20)
        time.sleep(3)  # For a heartbeat of each, and a pulse.
        yield json.loads(json.dumps(contents(settings)))


def _stock_calls(settings):
    return Calls(str(settings.server), headers=[("authorization", f"Bearer {TOKEN}")])


def _entries_at(url):
    return f"/apis/weightwire.dev/v1/namespaces/{url.removeprefix('kubernetes://')}/entries"
