import os

import pytest

from tests.support import stores


@pytest.fixture(scope="session")
def minio():
    with stores.minio() as store:
        yield store


@pytest.fixture(scope="session")
def azurite():
    with stores.azurite() as store:
        yield store


@pytest.fixture(scope="session")
def gcs():
    with stores.gcs() as store:
        yield store


@pytest.fixture
def use(monkeypatch):
    """`use(store, NAME=value)` makes its variables the only ones of any cloud. None unsets."""
    used = set()

    def point_at(store, **changes):
        for name in [name for name in os.environ if name.startswith(stores.VARIABLE_PREFIXES)]:
            monkeypatch.delenv(name)
        for name, value in {**store.env, **changes}.items():
            if value is not None:
                monkeypatch.setenv(name, str(value))
        store.front.reset()
        used.add(store)
        return store

    yield point_at
    for store in used:
        store.front.reset()


@pytest.fixture(params=["minio", "azurite", "gcs"])
def store(request, use):
    """Each service in turn, with its variables set and its front as new."""
    return use(request.getfixturevalue(request.param))
