"""The store contract on the real servers."""

import uuid

import pytest

from tests.support.store_contract import OneHandle, TwoHandles


class TestValkey(OneHandle, TwoHandles):
    @pytest.fixture
    def url(self, valkey):
        return valkey.url_with(prefix=uuid.uuid4().hex)


@pytest.mark.xdist_group("kubernetes")
class TestKubernetes(OneHandle, TwoHandles):
    @pytest.fixture
    def url(self, kubernetes, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
        return kubernetes.store_url()
