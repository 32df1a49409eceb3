"""A coordinator goes on from what 0.1.0 has left in Redis and in Kubernetes."""

import uuid

import pytest
import redis

from tests.release.recorded import stores
from tests.release.recorded.common import load, without_additions


def assert_as_recorded(url, name):
    expected = load(f"stores/{name}")["contents"]
    with stores.coordinator_on(url) as settings:
        assert without_additions(stores.contents(settings), expected) == expected


def test_redis(valkey):
    with redis.Redis("127.0.0.1", valkey.port) as client:
        stores.restore_redis(client, prefix := uuid.uuid4().hex)
    assert_as_recorded(valkey.url_with(prefix=prefix), "redis")


@pytest.mark.xdist_group("kubernetes")
def test_kubernetes(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    stores.restore_kubernetes(kubernetes, url := kubernetes.store_url())
    assert_as_recorded(url, "kubernetes")
