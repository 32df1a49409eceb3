import pytest

from tests.conftest import NOBODY


@pytest.fixture
def root(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def alone(connect, root):
    """A client that has the archive, and no coordinator."""
    return lambda **settings: connect(NOBODY, **{"archive": root, **settings})
