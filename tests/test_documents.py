import json

import pytest

from weightwire.documents import MAX_DEPTH, is_size, parse_json, parse_object


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    "text", ["[" * 100_000, nested(100_000), "9" * 5000, b"\xff\xfe\xfd", ""], ids=range(5)
)
def test_whatever_is_wrong_is_a_value_error(text):
    with pytest.raises(ValueError):
        parse_json(text)


def test_an_object_that_is_passed_on_has_a_limited_depth():
    assert parse_object(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    with pytest.raises(ValueError, match="beyond 64 levels"):
        parse_object(nested(MAX_DEPTH + 1))
    with pytest.raises(ValueError, match="not a JSON object"):
        parse_object("[]")


def test_a_size_is_a_whole_number_that_fits():
    assert is_size(0) and is_size(2**62 - 1)
    assert not any(map(is_size, [-1, 2**62, 1.0, float("inf"), True, "1", None]))
