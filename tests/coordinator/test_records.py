"""What a long run leaves in the directory."""

from contextlib import closing

import pytest

from tests.support.listed import announce, listing, record
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.directory.records import MAX_UNHELD
from weightwire.coordinator.stores.memory import MemoryStore
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import storage_content


@pytest.fixture
def store():
    with closing(MemoryStore()) as store:
        yield store


def step(directory, version, *, releases=True):
    name = announce(directory, record("m", str(version)), listing("h")).record.name
    if releases:
        directory.withdraw(pb.WithdrawRequest(claims=[pb.Claim(name=name, holder_id="h")]))


def test_only_old_versions_that_nobody_can_supply_are_forgotten_early(store):
    directory, count = Directory(store, 600), 4 * MAX_UNHELD
    step(directory, "held", releases=False)
    announce(directory, record("m", "pinned", content=storage_content("pinned")), None)
    for version in range(count):
        step(directory, version)
    listed = [v.record.name.version for v in directory.list(pb.ListRequest(model="m")).versions]
    assert listed[:2] == ["held", "pinned"]
    assert listed[2:] == [str(version) for version in range(count)][2 - len(listed) :]
    assert MAX_UNHELD <= len(listed[2:]) < 2 * MAX_UNHELD
    assert not directory.next(pb.NextRequest(model="m", after="0")).HasField("record")


@pytest.mark.parametrize("releases", [True, False])
def test_a_version_costs_no_more_for_all_those_before_it(store, monkeypatch, releases):
    directory, read, list_ = Directory(store, 600), [], store.list
    monkeypatch.setattr(store, "list", lambda key: read.extend(found := list_(key)) or found)
    costs = []
    for versions in (range(200), range(200, 1000)):
        for version in versions:
            step(directory, version, releases=releases)
        directory.next(pb.NextRequest(model="m"))
        costs.append(len(read) / versions.stop)
    assert costs[1] < 1.5 * costs[0]
