"""What a fleet's heartbeats cost the Kubernetes API, by that server's own count."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.modelexpress import test_sources as sources
from tests.modelexpress.support import refitting
from tests.modelexpress.support.servers import embedded
from tests.support.waiting import eventually
from weightwire.coordinator.stores.kubernetes import KubernetesBackend
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.settings import Settings

pytestmark = pytest.mark.xdist_group("kubernetes")

NAME = pb.Name(model="m", version="1")
HOLDERS, STOCK, ROUNDS = 100, 20, 2


def requests_so_far(kubernetes):
    counts = r'^apiserver_request_total\{.*group="weightwire.dev".*\} (\S+)$'
    return sum(map(float, re.findall(counts, kubernetes.request("GET", "/metrics"), re.MULTILINE)))


def test_heartbeats_cost_no_requests_of_their_own(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    settings = {"store": kubernetes.store_url(), "lease": 100}
    with (
        embedded(**settings) as stock,
        embedded(**settings) as other,
        closing(DirectoryClient(Settings.gather({"server": stock.address}))) as here,
        closing(DirectoryClient(Settings.gather({"server": other.address}))) as there,
        ThreadPoolExecutor(16) as pool,
    ):
        record = here.announce(pb.Record(name=NAME, content="c"), None, 20).record

        def arrive(number):
            here.announce(record, pb.Holder(id=str(number), address="127.0.0.1:9"), 20)
            if number < STOCK:
                sources.publish(stock, str(number))
            beat(number, 0)

        def beat(number, load):
            claim = pb.Claim(name=NAME, holder_id=str(number), stamp=record.stamp)
            assert not here.heartbeat([claim], load).forgotten
            follower = {"model": "m", "client_id": str(number), "held": [{"stamp": record.stamp}]}
            here.follow([pb.Follower(revision=1, **follower)])
            if number < STOCK:
                assert sources.beat(stock, str(number), source_load=load)
                assert refitting.register(stock, str(number)) == refitting.OK

        def loads_there():
            (version,) = there.list("m", 20)
            stocks = [ref.source_load for ref in other.ListSources().instances]
            return [holder.load for holder in version.holders] + stocks

        list(pool.map(arrive, range(HOLDERS)))
        began, before = time.monotonic(), requests_so_far(kubernetes)
        for turn in range(1, ROUNDS + 1):
            list(pool.map(beat, range(HOLDERS), [turn / ROUNDS] * HOLDERS))
        eventually(lambda: loads_there() == [1] * (HOLDERS + STOCK))
        requests = requests_so_far(kubernetes) - before
        # What two idle coordinators send in that time, and what was on its way as it began.
        idle = 2 * ((time.monotonic() - began) / KubernetesBackend.pulse_seconds + 3)
        assert 0 < requests <= idle
