"""`weightwire drain` and `weightwire status`, as commands, on holders in this process."""

import json
import re
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.commands import COMMAND, assert_one_sentence, run
from tests.support.dialling import FOREVER, address_of, fronts, held_in_mid_pull, relist
from tests.support.layouts import assert_same_bytes
from tests.support.load import metrics_server, reply
from tests.support.waiting import eventually
from weightwire.fabric.load import LoadSampler
from weightwire.transfer import node

WEIGHTS = layouts.plain(count=8)
NEAR, FAR = "zone=z1,rack=r1", "zone=z2,rack=r2"


@pytest.fixture
def coordinator():
    with ww.serve() as coordinator:
        yield coordinator


@pytest.fixture
def server(coordinator, monkeypatch):
    monkeypatch.setenv("WEIGHTWIRE_SERVER", coordinator.address)
    return coordinator.address


@pytest.fixture
def client(connect):
    def start(name, topology=NEAR, **settings):
        small_pieces = {"transport": "tcp", "buffer_bytes": "2MiB"}
        return connect(name=name, topology=topology, timeout=100, **small_pieces | settings)

    return start


@pytest.fixture
def holder(client):
    def start(name, **settings):
        (started := client(name, **settings)).publish("m", "1", WEIGHTS)
        return started

    return start


@contextmanager
def draining(*arguments):
    """A `drain` that has found a reader to wait for."""
    command = [*COMMAND, "drain", *arguments, "--timeout", str(FOREVER)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert "Waiting for 1 " in process.stderr.readline()
            yield process
        finally:
            process.kill()


def listed(client):
    (version,) = client._node.directory.list("m", 20)
    return version


def sources_of(holding):
    assert_same_bytes(holding.tensors, WEIGHTS)
    return {source.name for source in holding.report.sources}


def status_json():
    (version,) = json.loads(run("status", "--json").stdout)["versions"]
    return version


def status_tables():
    """Each table as rows by the name of their holder or reader, and each row by its headings."""
    tables = []
    for table in run("status").stdout.split("\n\n"):
        headings, *lines = (re.split("  +", line) for line in table.splitlines())
        rows = [dict(zip(headings, line, strict=False)) for line in lines]
        tables.append({row.get("HOLDER") or row["READER"]: row for row in rows})
    return tables


@pytest.mark.parametrize("by", ["name", "address"])
def test_drain_waits_for_its_reader_and_new_ones_go_elsewhere(holder, client, by):
    leaving = holder("leaving")
    holder("staying", topology=FAR)
    with (
        held_in_mid_pull(client("early"), "m", "1", serve=False) as finish,
        draining("leaving" if by == "name" else address_of(leaving)) as drain,
    ):
        assert sources_of(client("late").pull("m", "1", serve=False)) == {"staying"}
        assert drain.poll() is None
        assert sources_of(finish()) == {"leaving"}
        assert drain.wait(20) == 0
        assert "Drained" in drain.stdout.read()
    assert [member.name for member in listed(leaving).holders] == ["staying"]


def test_a_reader_with_an_old_listing_is_turned_away(coordinator, holder, client):
    leaving = holder("leaving")
    holder("staying", topology=FAR)
    before = coordinator._store.list("holders/")
    assert run("drain", "leaving").returncode == 0
    for entry in before:
        coordinator._store.swap(entry.key, None, entry.value, FOREVER)
    holding = client("reader").pull("m", "1")
    assert sources_of(holding) == {"staying"}
    assert address_of(leaving) in holding.report.fallbacks[0]


def test_drain_by_address_needs_no_coordinator(holder, client):
    with fronts() as front:
        nobody = front().address
        address = address_of(holder("leaving", peers=nobody, token="t"))
        assert run("drain", address, "--server", nobody, WEIGHTWIRE_TOKEN="t").returncode == 0
        both = [address, address_of(holder("staying", peers=nobody, token="t", topology=FAR))]
    assert sources_of(client("reader", peers=both, token="t").pull("m", "1")) == {"staying"}


def test_at_its_timeout_drain_fails_says_how_to_go_on_and_cuts_nobody_off(holder, client):
    leaving = holder("leaving")
    with held_in_mid_pull(client("reader"), "m", "1", serve=False) as finish:
        result = run("drain", "leaving", "--timeout", 0.2)
        assert (result.returncode, result.stdout) == (1, "")
        error = result.stderr.splitlines()[-1]
        assert re.match(r"error: leaving .*still has 1 after 0\.2 s.*--timeout", error)
        assert address_of(leaving) in error, "its name is no longer listed"
        (transfer,) = status_json()["transfers"]
        assert (transfer["name"], transfer["sources"]) == ("reader", ["(unlisted)"])
        assert sources_of(finish()) == {"leaving"}
    assert not listed(leaving).holders


def test_a_reader_that_is_drained_in_mid_pull_finishes_and_serves_nobody(holder, client):
    source = holder("source", topology=FAR)
    with held_in_mid_pull(client("relay"), "m", "1") as finish:
        assert run("drain", "relay").returncode == 0
        assert sources_of(client("during").pull("m", "1", serve=False)) == {"source"}
        assert sources_of(finish()) == {"source"}
    assert sources_of(client("after").pull("m", "1", serve=False)) == {"source"}
    assert [member.name for member in listed(source).holders] == ["source"]


def test_a_drained_relay_goes_on_feeding_the_reader_that_it_has(holder, client):
    holder("source", topology=FAR)
    follower = client("follower", stall_timeout=FOREVER)
    with (
        held_in_mid_pull(client("relay"), "m", "1") as finish_relay,
        held_in_mid_pull(follower, "m", "1") as finish_follower,
        draining("relay") as drain,
    ):
        assert sources_of(finish_relay()) == {"source"}
        assert drain.poll() is None
        assert "relay" in sources_of(finish_follower())
        assert drain.wait(20) == 0


def test_an_unknown_name_and_an_empty_address_are_one_sentence(holder):
    bystander = holder("bystander")
    assert_one_sentence(run("drain", "bystande"), "No holder is named 'bystande'")
    with fronts() as front:
        assert_one_sentence(run("drain", front().address), "was not drained.*refused")
    assert len(listed(bystander).holders) == 1


def test_drain_needs_the_holders_token(holder, client):
    address = address_of(holder("guarded", token="right"))
    assert_one_sentence(run("drain", address, WEIGHTWIRE_TOKEN="wrong"), "WEIGHTWIRE_TOKEN")
    reader = client("reader", token="right")
    assert sources_of(reader.pull("m", "1", serve=False)) == {"guarded"}


def test_status_shows_a_transfer_while_it_lasts(holder, client):
    source = holder("source", topology="rack=r1,zone=z1")
    holder("spare", topology=FAR)
    with held_in_mid_pull(client("reader", "host=n7,rack=r1,zone=z1"), "m", "1") as finish:
        eventually(lambda: listed(source).readers[0].reading.verified_bytes)
        (holders, readers), (transfer,) = status_tables(), status_json()["transfers"]
        finish()
    assert holders.keys() == {"source", "spare"}
    assert holders["source"]["PLACE"] == "zone=z1,rack=r1"
    assert readers.keys() == {"reader"}
    row = readers["reader"]
    assert (row["FROM"], row["PLACE"]) == ("source", "zone=z1,rack=r1,host=n7")
    assert re.fullmatch(r"[1-9][\d.]* [kM]B of 16 MB", row["PROGRESS"])
    assert (transfer["name"], transfer["sources"]) == ("reader", ["source"])
    assert transfer["place"] == {"zone": "z1", "rack": "r1", "host": "n7"}
    assert 0 < transfer["verified_bytes"] < transfer["nbytes"] == 16_000_000
    eventually(lambda: not listed(source).readers)


def test_status_shows_load_and_never_takes_unknown_for_idle(client, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "LoadSampler", partial(LoadSampler, sysfs=tmp_path))  # No NICs.
    with metrics_server() as busy, metrics_server() as idle, metrics_server() as broken:
        busy.reply = reply("vllm:kv_cache_usage_perc 0.75\n")
        idle.reply = reply("vllm:kv_cache_usage_perc 0\n")
        broken.reply = reply("", "500 Internal Server Error")
        urls = {"busy": busy.url, "idle": idle.url, "broken": broken.url, "unset": None}
        for name, url in urls.items():
            holder = client(name, load_metrics_url=url)
            _, heartbeat = holder._node.listen()
            if name in ("busy", "idle"):  # Or the load would wait for the next heartbeat.
                eventually(lambda heartbeat=heartbeat: heartbeat.load is not None)
            holder.publish("m", "1", WEIGHTS)
        eventually(lambda: broken.requests)
        (table,), holders = status_tables(), status_json()["holders"]
    shown = {h["name"]: (h["load"], table[h["name"]]["LOAD"]) for h in holders}
    unknown = (None, "unknown")
    assert shown == {"busy": (0.75, "75%"), "idle": (0, "0%"), "broken": unknown, "unset": unknown}


def test_a_hostile_place_stays_text(coordinator, client):
    place = {"rack": "[red]a\x1b[2J\nb", "\x1b]0;x\x07": "\u202e\x9b{0}%s"}
    relist(coordinator, client("holder").publish("m", "1", WEIGHTS), place=place)
    _, line = run("status").stdout.splitlines()
    assert line.isprintable()
    assert r"rack=[red]a\x1b[2J\nb" in line
    assert line.endswith("{0}%s")
    as_json = run("status", "--json").stdout
    assert as_json.strip().isprintable()
    assert json.loads(as_json)["versions"][0]["holders"][0]["place"] == place
