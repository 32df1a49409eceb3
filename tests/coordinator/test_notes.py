import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually, free_port
from weightwire.coordinator.directory import notes
from weightwire.errors import Unavailable
from weightwire.storage.hub.notes import SharedNotes


@pytest.fixture
def shared_notes(connect):
    return lambda patience=20: SharedNotes(connect()._node.directory, patience)


def if_fresh(note, fresh):
    return fresh


def test_no_answer_is_older_than_the_question(shared_notes, model):
    asked, go_on, arrived = [], threading.Event(), threading.Semaphore(0)

    def ask(last):
        asked.append(last)
        go_on.wait(20)
        return {"round": len(asked)}

    def will_do(note, fresh):
        arrived.release()
        return fresh

    shared_notes().offer([model], {"round": 0})
    with ThreadPoolExecutor(11) as pool:
        first = pool.submit(shared_notes().settle, [model], ask, if_fresh)
        eventually(lambda: asked)
        later = [pool.submit(shared_notes().settle, [model], ask, will_do) for _ in range(10)]
        assert all(arrived.acquire(timeout=20) for _ in later)
        go_on.set()
    assert [each.result()["round"] for each in (first, *later)] == [1] + [2] * 10
    assert asked == [{"round": 0}, {"round": 1}]


def test_a_turn_that_finds_a_good_note_ends_and_frees_all_who_wait(
    shared_notes, model, monkeypatch
):
    monkeypatch.setattr(notes, "_TURN_SECONDS", 600)
    asked, go_on, arrived, freshness = [], threading.Event(), threading.Semaphore(0), []

    def ask(last):
        asked.append(last)
        go_on.wait(20)
        return {"whole": True}

    def if_whole(note, fresh):
        if note["whole"]:
            freshness.append(fresh)
        arrived.release()
        return note["whole"]

    shared_notes().offer([model], {"whole": False})
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(shared_notes().settle, [model], ask, if_fresh)
        eventually(lambda: asked)
        later = [pool.submit(shared_notes().settle, [model], ask, if_whole) for _ in range(5)]
        assert all(arrived.acquire(timeout=20) for _ in later)
        go_on.set()
    assert [each.result() for each in (first, *later)] == [{"whole": True}] * 6
    assert len(asked) == 1
    assert sorted(freshness) == [False] + [True] * 4  # None was let go by its deadline.


def test_after_a_failure_all_ask_at_once_and_the_last_answer_stays(shared_notes, model):
    shared_notes().settle([model], lambda _: {"old": True}, if_fresh)
    arrived, turns, together = threading.Semaphore(0), [1], threading.Barrier(4)

    def ask(last):
        assert last == {"old": True}
        if turns and turns.pop():
            assert all(arrived.acquire(timeout=20) for _ in range(5))
        else:
            together.wait(20)
        raise Unavailable("down")

    def settle(number):
        seen = []

        def will_do(note, fresh):
            seen or seen.append(arrived.release())
            return fresh

        with pytest.raises(Unavailable):
            shared_notes().settle([model], ask, will_do)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(settle, range(5)))
    shared_notes().offer([model], {"cached": True})
    assert shared_notes().last([model]) == {"old": True}


def test_nobody_waits_past_its_deadline_for_one_that_stalls(shared_notes, model):
    def stall(last):
        return shared_notes(0.2).settle([model], lambda _: {"mine": True}, if_fresh)

    assert shared_notes().settle([model], stall, if_fresh) == {"mine": True}


def test_with_no_coordinator_each_asks_for_itself(connect):
    shared_notes = SharedNotes(connect(f"127.0.0.1:{free_port()}")._node.directory, 20)
    assert shared_notes.settle(["topic"], lambda last: {"last": last}, if_fresh) == {"last": None}
