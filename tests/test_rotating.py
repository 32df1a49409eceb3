import pytest

from weightwire.rotating import parse_tokens


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_file_of_tokens_may_end_its_lines_in_any_way(end):
    assert parse_tokens(end.join([b"# Rotated weekly", b"old", b"new", b""])) == ("old", "new")
