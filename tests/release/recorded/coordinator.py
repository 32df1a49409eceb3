"""The coordinator's protocol: a small fleet's day, and the recording of its calls."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

import weightwire as ww
from tests.release.recorded.common import MODEL, TOKEN, as_text, step
from tests.support.layouts import assert_same_bytes
from tests.support.steps import cut
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.storage.hub.notes import SharedNotes

NOTE = {"endpoint": "https://hub.example", "commit": "c" * 40}
TOPIC = ("hub-branch-1", MODEL, "main")


@contextmanager
def fleet(address, pause=lambda: None):
    """Yields once every call has been made, with the holdings still there."""
    with ExitStack() as stack:

        def connect(name, **more):
            settings = {"token": TOKEN, "timeout": 10, "transport": "tcp", "name": name, **more}
            return stack.enter_context(ww.connect(address, topology="rack=r1", **settings))

        trainer, worker, other = connect("trainer"), connect("worker"), connect("rank 1")
        trainer.publish(MODEL, "step 0", step(0)).release()
        trainer.retire(MODEL, "step 0")
        published = trainer.publish(MODEL, "step 1", step(1), metadata={"é": 1})
        with pytest.raises(ww.Conflict):
            other.publish(MODEL, "step 1", step(2))
        assert worker.wait(MODEL, after="step 0") == "step 1"
        pause()
        assert_same_bytes(worker.pull(MODEL, "step 1").tensors, step(1))
        pause()
        published.wait_for_readers(1)
        pause()
        with pytest.raises(ww.NotFound):
            other.describe(MODEL, "step 0", timeout=0)
        for rank, client in enumerate((trainer, other)):
            place = {"rank": rank, "world_size": 2, "run": "run", "variant": "halves"}
            client.publish(MODEL, "step 2", cut(step(2), 1, 2, rank), **place)
        (info,) = worker.versions(MODEL)
        assert (info.version, info.holders, info.metadata) == ("step 1", 2, {"é": 1})
        _seldom_called(trainer._node.directory, published._claim, published._record.content)
        pause()
        yield


def _seldom_called(directory, claim, content):
    """Those that only time, a large version, the Hub or access rules bring about."""
    assert not directory.heartbeat([claim], 0.5).forgotten
    assert SharedNotes(directory, 10).settle(TOPIC, lambda _: NOTE, lambda _, fresh: fresh) == NOTE
    directory.require_publish(MODEL)
    reading = pb.Reading(content=content, selector="balanced", levels=["rack"])
    reader = pb.Holder(id="late", name="late", nbytes=1, place={"rack": "r1"}, reading=reading)
    seat = directory.join(pb.JoinRequest(name=claim.name, reader=reader), 10)
    assert seat.reading.key and set(seat.reading.sources) <= {each.id for each in seat.members}
    directory.leave(pb.Claim(name=claim.name, holder_id=reader.id))


@contextmanager
def serving(answer):
    """Yields the address of a server that gives `answer(path, request, context)` for any call."""

    class Everything(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda *call: answer(details.method, *call))

    with ThreadPoolExecutor(32) as pool:
        server = grpc.server(pool, [Everything()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def headers_of(context):
    return {key: value for key, value in context.invocation_metadata() if key != "user-agent"}


def record(path):
    def forward(method, request, context):
        headers = headers_of(context)
        reply = channel.unary_unary(method)(request, metadata=list(headers.items()))
        if context.is_active():
            call = {"path": method, "headers": headers}
            calls.append(call | {"request": request.hex(), "reply": reply.hex()})
        return reply

    calls = []
    with (
        ww.serve(token=TOKEN) as real,
        grpc.insecure_channel(real.address) as channel,
        serving(forward) as address,
        fleet(address, pause=lambda: time.sleep(0.2)),
    ):
        pass
    path.write_text(as_text(calls))
