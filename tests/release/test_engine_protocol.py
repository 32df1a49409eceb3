"""Today's `fleet` against the answers of 0.1.0's ranks, and today's rank against its `fleet`."""

import json

import pytest

from tests.release.recorded import engines
from tests.release.recorded.common import MODEL, blurred, load, without_additions
from tests.support.toy_engine import plainly_loaded, unlike, weights_for
from tests.support.waiting import eventually
from weightwire.integrations import fleet

RECORDINGS = load("engines")
EACH_ENGINE = pytest.mark.parametrize("name", RECORDINGS)


def unpacked(value):
    """Both engines carry our JSON inside strings of theirs."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        return unpacked(json.loads(value))
    if isinstance(value, dict):
        return {key: unpacked(item) for key, item in value.items()}
    return list(map(unpacked, value)) if isinstance(value, list | tuple) else value


def is_waiting(reply):
    return '"ready": false' in json.dumps(unpacked(reply))


@EACH_ENGINE
def test_todays_fleet_updates_a_released_engine(name):
    calls, asked = iter(RECORDINGS[name]), []

    def answer(route, body):
        call = next(calls)
        asked.append((call, {"route": route, "body": body}))
        return call["status"], call["reply"]

    with engines.serving(answer) as url:
        engines.operate(url)
    assert next(calls, None) is None
    for call, today in asked:
        expected = blurred(unpacked({key: call[key] for key in today}), any_value=["caller"])
        today = blurred(unpacked(today), any_value=["caller"])
        assert without_additions(today, expected) == expected


@EACH_ENGINE
def test_todays_rank_obeys_the_released_fleet(name):
    def until_ready(route, body):
        poll = json.loads(json.dumps(body).replace("prefetch", "poll"))
        if is_waiting(reply := front(route, body)):
            return eventually(lambda: not is_waiting(again := front(route, poll)) and again)
        return reply

    unsteady = ("seconds", "install_seconds", "path", "offers", "address", "transport")
    unsteady += ("form", "passed_over")  # Wording.
    with engines.running_rank() as control:
        front = engines.FRONTS[name](control)
        for call in RECORDINGS[name]:
            _, reply = until_ready(call["route"], call["body"])
            if not is_waiting(call["reply"]):
                expected = blurred(unpacked(call["reply"]), any_value=unsteady)
                today = blurred(unpacked(reply), any_value=unsteady)
                assert without_additions(today, expected) == expected
        expected = plainly_loaded(engines.KINDS, weights_for(engines.KINDS, 2))
        assert unlike(control.rank.engine.model, expected) == []


def test_a_rank_refuses_a_later_protocol_or_step_and_keeps_its_version():
    request = {"protocol": 1, "step": "prefetch", "model": MODEL, "version": "step 2"}
    with engines.running_rank() as control:
        for later in ({"protocol": 2}, {"step": "rewind"}):
            answer = control.answer(request | later)
            assert "upgrade" in answer["error"]
            assert (answer["protocol"], answer["version"]) == (1, "step 1")
        assert "error" not in control.answer(request | {"a later key": 1})


@EACH_ENGINE
def test_fleet_refuses_an_engine_of_a_later_protocol_and_does_not_pause_it(name):
    class Later:
        def answer(self, request):
            return {"protocol": 2}

    front = engines.FRONTS[name](Later())
    with (
        engines.serving(front) as url,
        pytest.raises(fleet.UpdateFailed, match=r"protocol 2.*upgrade weightwire here"),
    ):
        fleet.update(url, MODEL, "step 2")
    assert not front.paused
