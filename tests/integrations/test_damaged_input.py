"""What `make fuzz` has found."""

import pytest

import weightwire as ww
from tests.support.canned import answering, dumped, http_reply
from weightwire.integrations import fleet
from weightwire.integrations.compile_caches import pack
from weightwire.integrations.engine.options import Options

RANK = {"protocol": 1, "model": "m", "version": "1", "problem": "", "torn": False, "asleep": False}
RUNNING = {"is_paused": False}


def test_json_that_is_nested_deeply_is_refused(tmp_path):
    (tmp_path / pack.INDEX).write_text("[" * 9000)
    with pytest.raises(ww.InvalidInput, match="nested too deeply"):
        pack.read_index(tmp_path)
    with pytest.raises(ww.InvalidInput, match="give a JSON object"):
        Options.parse("[" * 9000)


@pytest.mark.parametrize(
    ("rank", "paused", "state"),
    [
        (RANK, RUNNING, "serving"),
        (RANK, [], "unreachable"),
        (RANK | {"model": []}, RUNNING, "unreachable"),
        ({"protocol": 1}, RUNNING, "unreachable"),
    ],
)
def test_an_engine_that_answers_in_another_form_is_reported(rank, paused, state):
    answers = RUNNING, {"results": [["weightwire"]]}, {"results": [rank]}, paused
    with answering(*(http_reply(b"HTTP/1.1 200 OK", dumped(answer)) for answer in answers)):
        assert [report.state for report in fleet.status("127.0.0.1:9")] == [state]


def test_a_chunk_of_a_negative_size_is_no_answer():
    with answering(http_reply(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked", b"-5\r\n{}\r\n")):
        assert "gave no answer" in fleet.status("127.0.0.1:9")[0].error
