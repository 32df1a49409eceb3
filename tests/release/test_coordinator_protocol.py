"""Today's clients against the replies of 0.1.0's coordinator, and today's against its clients."""

import re
import threading
from typing import NamedTuple

import grpc
import pytest
from google.protobuf import json_format, message_factory

import weightwire as ww
from tests.release.recorded.common import (
    MODEL,
    TOKEN,
    blurred,
    fields_of,
    load,
    released,
    schemas,
    step,
)
from tests.release.recorded.coordinator import fleet, headers_of, serving
from tests.support.waiting import eventually

CALLS = load("coordinator")
METHODS = schemas().FindServiceByName("weightwire.v1.Coordinator").methods_by_name
LATER_FIELD = b"\xfa\x3f\x03new"  # Number 1023, of three bytes.

# Clients make these up, or have them from their machine.
THE_CLIENTS = ("id", "holder_id", "client_id", "asker_id", "request_id", "address", "local_socket")
THE_CLIENTS += ("machine", "network")
# These depend on the moment, or are advice that a coordinator is free to change.
UNSTEADY = ("load", "wait_seconds", "revision", "verified_bytes", "follower", "followers")
ADVICE = ("heartbeat_seconds", "rest_seconds", "key", "sources")


class Call(NamedTuple):
    request: type
    reply: type

    @classmethod
    def at(cls, path):
        method = METHODS[path.rpartition("/")[2]]
        return cls(*map(message_factory.GetMessageClass, (method.input_type, method.output_type)))


def parsed(kind, data):
    return fields_of(kind.FromString(bytes.fromhex(data) if isinstance(data, str) else data))


def serialized(kind, fields):
    return json_format.ParseDict(fields, kind()).SerializeToString()


class Translation(dict):
    """From the recorded values of what one side makes up, to today's."""

    def __init__(self, is_made_up):
        self._is_made_up = is_made_up

    def learn(self, was, now, key=""):
        if isinstance(was, dict) and isinstance(now, dict):
            for name in was.keys() & now.keys():
                self.learn(was[name], now[name], name)
        elif isinstance(was, list) and isinstance(now, list):
            for pair in zip(was, now, strict=False):
                self.learn(*pair, key)
        elif isinstance(was, str) and self._is_made_up(key, was):
            self.setdefault(was, now)

    def of(self, value):
        if isinstance(value, dict):
            return {self.get(key, key): self.of(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.of, value))
        return self.get(value, value) if isinstance(value, str) else value


def test_every_call_is_recorded():
    assert {call["path"].rpartition("/")[2] for call in CALLS} == set(METHODS)


@pytest.mark.parametrize("more", [b"", LATER_FIELD], ids=["as recorded", "with later fields"])
def test_todays_coordinator_answers_the_released_clients(more):
    stamps = Translation(lambda key, value: key == "tag" or re.fullmatch(r"\d{19}", value))
    with ww.serve(token=TOKEN) as server, grpc.insecure_channel(server.address) as channel:
        for call in CALLS:
            kinds, headers = Call.at(call["path"]), list(call["headers"].items())
            request = serialized(kinds.request, stamps.of(parsed(kinds.request, call["request"])))
            answer = channel.unary_unary(call["path"])(request + more, 30, headers)
            expected, reply = parsed(kinds.reply, call["reply"]), parsed(kinds.reply, answer)
            stamps.learn(expected, reply)
            same = (blurred(each, any_value=ADVICE) for each in (reply, stamps.of(expected)))
            assert next(same) == next(same), call["path"]


class ReleasedCoordinator:
    """Gives the recorded reply to a request that is as recorded, and counts as down for others."""

    def __init__(self, change=lambda path, reply: reply):
        self.answered, self._change = set(), change
        self._names = Translation(lambda key, _: key in THE_CLIENTS)
        self._lock = threading.Lock()

    def __call__(self, path, data, context):
        def question(fields):
            return blurred(fields, any_value=(*THE_CLIENTS, "sources"), optional=UNSTEADY)

        kinds, headers = Call.at(path), headers_of(context)
        request = parsed(kinds.request, data)
        like = [
            number
            for number, call in enumerate(CALLS)
            if call["path"] == path
            and call["headers"].items() <= headers.items()
            and question(parsed(kinds.request, call["request"])) == question(request)
        ]
        if not like:  # Calls in the background depend on the moment, and are tried again.
            context.abort(grpc.StatusCode.UNAVAILABLE, f"The recording has no {path} {request}")
        with self._lock:
            number = next((each for each in like if each not in self.answered), like[-1])
            self.answered.add(number)
            self._names.learn(parsed(kinds.request, CALLS[number]["request"]), request)
            reply = self._names.of(parsed(kinds.reply, CALLS[number]["reply"]))
        return self._change(path, serialized(kinds.reply, reply))


@pytest.mark.parametrize("more", [b"", LATER_FIELD], ids=["as recorded", "with later fields"])
def test_todays_clients_work_with_the_released_coordinator(more):
    coordinator = ReleasedCoordinator(lambda _, reply: reply + more)
    with serving(coordinator) as address, fleet(address):
        # `Follow` is called in the background.
        eventually(
            lambda: len({CALLS[n]["path"] for n in set(coordinator.answered)}) == len(METHODS)
        )


def test_a_coordinator_keeps_the_later_fields_of_records_and_listings():
    announce, find = (
        next(call for call in CALLS if call["path"].endswith(name)) for name in ("Announce", "Find")
    )
    request = released("AnnounceRequest").FromString(bytes.fromhex(announce["request"]))
    for part in (request.record, request.holder):
        part.MergeFromString(LATER_FIELD)
    request.holder.transports.append("quic")
    question = released("FindRequest")(name=request.record.name, network=request.holder.network)
    with ww.serve(token=TOKEN) as server, grpc.insecure_channel(server.address) as channel:
        for call, sent in ((announce, request), (find, question)):
            headers = list(call["headers"].items())
            reply = channel.unary_unary(call["path"])(sent.SerializeToString(), 30, headers)
    assert reply.count(LATER_FIELD) == 2 and b"quic" in reply


def test_a_later_outcome_is_not_taken_for_a_conflict():
    later = released("AnnounceReply")(outcome=99).SerializeToString()
    with (
        serving(lambda path, *_: later if path.endswith("Announce") else b"") as address,
        ww.connect(address) as client,
        pytest.raises(ww.Unavailable, match=r"later.*upgrade weightwire here"),
    ):
        client.publish(MODEL, "step 1", step(1))


def test_a_coordinator_of_only_a_later_protocol_is_refused():
    def refuse(path, request, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")

    with (
        serving(refuse) as address,
        ww.connect(address) as client,
        pytest.raises(ww.Unavailable, match=r"protocol.*upgrade whichever is older"),
    ):
        client.versions(MODEL)
