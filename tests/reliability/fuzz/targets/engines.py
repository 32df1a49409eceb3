"""What an engine is given as options, and what it answers to `fleet`."""

import os

from tests.reliability.fuzz.base import Target, target
from tests.support.canned import answering, dumped, http_reply
from weightwire.errors import InvalidInput
from weightwire.integrations import fleet
from weightwire.integrations.engine.options import Options


@target
def engine_options():
    def check(data):
        options = Options.parse(os.fsdecode(data))
        assert Options.parse(options.as_extra()) == options

    return Target(check, [[dumped(Options("m", "1", "s3://bucket/m", "main").as_extra())]])


@target
def engine_answers():
    ok, absent = b"HTTP/1.1 200 OK", b"HTTP/1.1 404 Not Found"

    def check(url, *parts):
        with answering(*map(http_reply, parts[::2], parts[1::2])):
            (report,) = fleet.status(os.fsdecode(url))
        assert str(report).isprintable()
        if report.error:
            raise InvalidInput(report.error)

    rank = {"protocol": 1, "model": "m", "version": "1", "problem": None}
    rank |= {"torn": False, "asleep": False, "paused": False, "adapter_paths": {}}
    paused, methods = dumped({"is_paused": False}), dumped({"results": [["weightwire"]]})
    vllm = [ok, paused, ok, methods, ok, dumped({"results": [rank]}), ok, paused]
    sglang = [absent, dumped({"detail": {"error": "no"}})] * 2
    sglang += [ok, dumped({"message": dumped([rank]).decode()}), ok, b""]
    return Target(check, [[b"http://engine.invalid:8000/v1", *parts] for parts in (vllm, sglang)])
