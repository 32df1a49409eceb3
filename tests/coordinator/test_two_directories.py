import pytest

from tests.support.two_directories import TwoDirectories


class TestOnSqlite(TwoDirectories):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite://{tmp_path}/db"
