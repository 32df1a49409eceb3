import pytest

from tests.support.dialling import fronts


@pytest.fixture
def front():
    with fronts() as make:
        yield make
