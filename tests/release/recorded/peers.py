"""The peer protocol: what a holder holds, what readers do with it, and the recording of that."""

import time
from contextlib import closing, contextmanager

import pytest
import torch

import weightwire as ww
from tests.release.recorded.common import MODEL, TOKEN, as_text, step
from tests.release.recorded.sockets import tapped
from tests.support.layouts import assert_same_bytes
from weightwire.cli.admin import drain_holder
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.peer_pb2 import Open, Request, Selection
from weightwire.settings import Settings
from weightwire.transfer.reading.handshake import ask, hear_greeting, run_errand, shake_hands
from weightwire.transport.tcp import dial_tcp


@contextmanager
def holder():
    """Yields its address. The limit on its rate makes a delta worth asking for."""
    settings = {"token": TOKEN, "name": "trainer", "max_upload_rate": "1MB"}
    with ww.serve(token=TOKEN) as server, ww.connect(server.address, **settings) as client:
        for number in (1, 2):
            client.publish(MODEL, f"step {number}", step(number), delta=True, metadata={"é": 1})
        (version, _) = client._node.directory.list(MODEL, 20)
        yield version.holders[0].address


def reader(address, transport="tcp", token=TOKEN):
    return ww.connect(peers=address, transport=transport, token=token, timeout=20)


def whole(address, transport="tcp"):
    with reader(address, transport) as client:
        holding = client.pull(MODEL, "step 1", serve=False)
        assert_same_bytes(holding.tensors, step(1))
        assert [source.transport for source in holding.report.sources] == [transport]


def slices(address):
    part = torch.zeros(20, 7, dtype=torch.bfloat16)
    with reader(address) as client:
        client.pull(MODEL, "step 1", {"layers.0.up": ww.Shard(part, (4, 3), (24, 20))}, serve=False)
    assert_same_bytes({"up": part}, {"up": step(1)["layers.0.up"][4:, 3:10]})


def delta(address):
    with reader(address) as client:
        into = client.pull(MODEL, "step 1").tensors
        report = client.pull(MODEL, "step 2", into).report
        assert_same_bytes(into, step(2))
        assert 0 < report.wire_bytes < report.nbytes / 4


def another_token(address):
    with reader(address, token="another") as client, pytest.raises(ww.Unauthorized):
        client.pull(MODEL, "step 1")


def seldom_asked(address):
    """The requests that only a relay, a damaged read or a tied tensor brings about."""
    settings, name = Settings.gather({}), Name(model=MODEL, version="step 1")
    (found,) = run_errand(settings, address, [TOKEN], Open(inquiry=name), 20).inventory.versions
    opening = Open(model=MODEL, holder_id=found.holders[0].id, content=found.record.content)
    opening.transport, opening.pull_id = "tcp", bytes(16)
    blocks = Selection(block_ranges=torch.tensor([0, 2]).numpy().tobytes())
    with closing(dial_tcp(address, 20, settings)) as channel:
        shake_hands(channel, hear_greeting(channel), [TOKEN], opening, "opened", print)
        ask(channel, Request(vouch=True), "ready", print)
        ask(channel, Request(expect=blocks), "ready", print)
        ask(channel, Request(verify=blocks), "intact", print)
        ask(channel, Request(digest=blocks, digest_kind="sum64"), "data", print)
        channel.send(Request(leave=True))


def drain(address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTWIRE_TOKEN", TOKEN)
        drain_holder(None, address, 20)


CASES = {
    "tcp": whole,
    "local": lambda address: whole(address, "local"),
    "nixl": lambda address: whole(address, "nixl"),
    "slices": slices,
    "delta": delta,
    "another token": another_token,
    "seldom asked": seldom_asked,
    "drain": drain,
}


def record(path):
    cases = {}
    with holder() as address:
        for name, case in CASES.items():
            with tapped() as cases[name]:
                case(address)
                time.sleep(0.5)  # For the last words to pass the tap.
            assert {turns[0][0] for turns in cases[name]} == {"listener"}, "a knock came first"
    path.write_text(as_text(cases))
