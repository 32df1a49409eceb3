"""Digests, content ids and keys. One that changed would split a fleet, or void an archive."""

import pytest

from tests.release.recorded.common import load
from tests.release.recorded.values import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_they_come_out_as_they_did(kind):
    assert KINDS[kind]() == load("values")[kind]
