"""One Valkey and one API server for each worker. A test that stops either starts its own."""

import os

import pytest

from tests.support.cluster import run_kubernetes, run_valkey

# No test may reach the user's own cluster.
os.environ["KUBECONFIG"] = os.devnull
for variable in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
    os.environ.pop(variable, None)


@pytest.fixture(scope="session")
def valkey():
    with run_valkey() as running:
        yield running


@pytest.fixture(scope="session")
def kubernetes():
    with run_kubernetes() as running:
        yield running
