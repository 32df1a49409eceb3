import uuid

import pytest

from tests.support.two_directories import TwoDirectories


class TestValkey(TwoDirectories):
    @pytest.fixture
    def url(self, valkey):
        return valkey.url_with(prefix=uuid.uuid4().hex)


@pytest.mark.xdist_group("kubernetes")
class TestKubernetes(TwoDirectories):
    @pytest.fixture
    def url(self, kubernetes, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
        return kubernetes.store_url()
