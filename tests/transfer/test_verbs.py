"""Names, versions and waiting."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICES, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes


def weights(value=1.0):
    return {"w": torch.full((4, 3), value), "b": torch.arange(3)}


def test_describe_tells_what_was_published(connect, model):
    connect().publish(model, "v", weights(), metadata={"step": 7, "note": "é"})
    connect().publish(model, "v", weights(2), variant="tp=2")
    info = connect().describe(model, "v")
    assert (info.model, info.version, info.complete, info.holders) == (model, "v", True, 1)
    assert (info.nbytes, info.variants) == (72, ("", "tp=2"))
    assert info.metadata == {"step": 7, "note": "é"}
    assert info.tensors == {"w": ((4, 3), "float32"), "b": ((3,), "int64")}


def test_variants_hold_their_own_bytes_and_order_nothing(connect, model):
    client = connect()
    client.publish(model, "1", weights(1))
    client.publish(model, "2", weights(2), variant="fused")
    assert_same_bytes(client.pull(model, "2", variant="fused").tensors, weights(2))
    assert client.wait(model) == "1"
    assert [info.version for info in client.versions(model)] == ["1"]
    with pytest.raises(ww.NotFound):
        client.pull(model, "2", timeout=0)


def test_names_are_exact_whatever_they_contain(connect, model):
    client, names = connect(), ["a", "A", "a/b", "a%2Fb", "a/", " a", "é\n", "..", "%"]
    for number, name in enumerate(names):
        client.publish(model + name, name, weights(number))
    for number, name in enumerate(names):
        assert [info.version for info in client.versions(model + name)] == [name]
        assert_same_bytes(client.pull(model + name, name).tensors, weights(number))


def test_versions_are_ordered_by_completion_and_not_by_name(connect, model):
    client = connect()
    assert client.versions(model) == []
    for version in ("step-9", "step-10", "a"):
        client.publish(model, version, weights())
    assert [info.version for info in client.versions(model)] == ["step-9", "step-10", "a"]
    assert connect().wait(model, after="step-9") == "a"
    with pytest.raises(ww.Unavailable, match="later than 'a'"):
        connect().wait(model, after="a", timeout=0.2)


@pytest.mark.parametrize("verb", ["pull", "describe", "wait"])
def test_waiting_is_a_watch_and_not_a_poll(connect, model, verb):
    client = connect()
    directory, calls = client._node.directory, []
    call = directory.call
    directory.call = lambda method, *rest: calls.append(method) or call(method, *rest)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(getattr(client, verb), model, *([] if verb == "wait" else ["1"]))
        time.sleep(1)
        assert not waiting.done()
        assert len([call for call in calls if call != "Follow"]) <= 2  # That one is a heartbeat.
        connect().publish(model, "1", weights())
        assert getattr(waiting.result(10), "version", waiting.result()) == "1"


def test_a_version_that_nobody_has_is_not_found(connect, model):
    with pytest.raises(ww.NotFound, match=f"version '1' of '{model}'"):
        connect().pull(model, "1", timeout=0.1)


def test_a_version_whose_holders_have_left_is_unavailable_until_one_returns(connect, model):
    connect().publish(model, "1", weights()).release()
    with pytest.raises(ww.Unavailable, match="no holder"):
        connect().pull(model, "1", timeout=0.1)
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(connect().pull, model, "1")
        time.sleep(0.3)
        connect().publish(model, "1", weights())
        assert_same_bytes(pulling.result(10).tensors, weights())


def test_other_bytes_under_a_held_name_conflict_and_leave_nothing_behind(connect, model):
    first, second = connect().publish(model, "1", weights(1)), connect()
    with pytest.raises(ww.Conflict, match="retire"):
        second.publish(model, "1", weights(2))
    assert second.describe(model, "1").holders == 1
    assert not second._node._offers
    first.release()
    second.publish(model, "1", weights(2))
    assert_same_bytes(connect().pull(model, "1").tensors, weights(2))


@pytest.mark.parametrize("device", DEVICES)
def test_the_same_bytes_join_whatever_their_order_ties_and_device(connect, model, device):
    connect().publish(model, "1", layouts.tied())
    again = dict(reversed(layouts.tied(torch_device(device), untie=True).items()))
    with passing_tensors_on(device):
        connect().publish(model, "1", again)
        with pytest.raises(ww.Conflict):
            connect().publish(model, "1", layouts.tied(torch_device(device), differ=True))
    assert connect().describe(model, "1").holders == 2


def test_of_racing_publishers_exactly_one_wins(connect, model):
    def attempt(client, value):
        try:
            return client.publish(model, "1", weights(value)) and [value]
        except ww.Conflict:
            return []

    with ThreadPoolExecutor(8) as pool:
        results = pool.map(attempt, [connect() for _ in range(8)], range(8))
        (winner,) = [value for result in results for value in result]
    assert_same_bytes(connect().pull(model, "1").tensors, weights(winner))


def test_retiring_frees_the_name_and_old_holders_never_match_it(connect, model):
    client = connect()
    client.publish(model, "1", weights(1))
    client.publish(model, "1", weights(1), variant="x")
    client.retire(model, "1")
    assert client.versions(model) == []
    with pytest.raises(ww.NotFound):
        client.describe(model, "1", variant="x", timeout=0)
    connect().publish(model, "1", weights(2))
    assert client.describe(model, "1").holders == 1
    assert_same_bytes(connect().pull(model, "1").tensors, weights(2))


def test_waiting_after_a_retired_version_never_goes_back(connect, model):
    trainer, worker = connect(), connect()
    for step in "12":
        trainer.publish(model, step, weights(int(step)))
    assert worker.wait(model) == "2"
    trainer.retire(model, "2")
    for client in (worker, connect()):
        with pytest.raises(ww.Unavailable):
            client.wait(model, after="2", timeout=0)
    trainer.publish(model, "2", weights(3))
    assert worker.wait(model, after="2") == "2"


def test_the_report_adds_up(connect, model):
    connect().publish(model, "1", layouts.plain(count=2))
    report = connect().pull(model, "1").report
    assert report.nbytes == report.wire_bytes == report.sources[0].nbytes == 4_000_000
    assert (report.checked, report.fallbacks, report.sources[0].transport) == (True, (), "local")
    assert sum(report.stages.values()) == pytest.approx(report.seconds)
    assert {"discovery", "handshake", "planning", "wire", "publication"} <= report.stages.keys()
    assert str(report).startswith("4.00 MB in ")


def test_one_client_serves_many_threads(connect, model, transport):
    client = connect(transport=transport, buffer_bytes="1MiB")

    def round_trip(seed):
        values = layouts.noise((600, 500), seed=seed)
        with client.publish(model, str(seed), {"w": values.T}):
            into = {"w": torch.empty(600, 500).T}
            client.pull(model, str(seed), into).release()
        assert_same_bytes(into, {"w": values.T})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(round_trip, range(18)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.publish("", "1", weights()), "model must be a string"),
        (lambda c: c.publish("m", 7, weights()), "version must be a string"),
        (lambda c: c.publish("m" * 5000, "1", weights()), "limit is 4,096"),
        (lambda c: c.publish("m\udc80", "1", weights()), "not valid Unicode"),
        (lambda c: c.publish("m", "1", {}), "no tensors"),
        (lambda c: c.publish("m", "1", torch.ones(2)), "nn.Module or a mapping"),
        (lambda c: c.publish("m", "1", weights(), metadata={"x": object()}), "JSON object"),
        (lambda c: c.publish("m", "1", weights(), metadata={"x": "y" * 70_000}), "limit"),
        (lambda c: c.pull("m", "1", timeout=-1), "timeout=-1"),
        (lambda c: c.wait("m", timeout=float("nan")), "timeout=nan"),
        (lambda c: c.load(7), "Expected a folder"),
        (lambda c: c.load("ftp://localhost/key"), "Expected a folder"),
    ],
)
def test_bad_arguments_are_named(connect, call, message):
    with pytest.raises(ww.InvalidInput, match=message):
        call(connect())


def test_closing_a_client_ends_its_waits_and_refuses_later_calls(connect, model):
    client = connect()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, model)
        time.sleep(0.2)
        client.close()
        with pytest.raises(ww.InvalidInput, match="closed"):
            waiting.result(10)
    with pytest.raises(ww.InvalidInput, match="closed"):
        client.publish(model, "1", weights())


def test_a_waiting_pull_takes_the_version_of_a_restarted_publisher(connect, model):
    connect().publish(model, "1", weights(1)).release()
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(connect().pull, model, "1")
        time.sleep(0.3)
        connect().publish(model, "1", weights(2))
        assert_same_bytes(pulling.result(10).tensors, weights(2))


def test_waiting_after_a_version_that_is_yet_to_come_does_not_return_it(connect, model):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(connect().wait, model, after="1")
        for version in "12":
            time.sleep(0.3)
            connect().publish(model, version, weights())
        assert waiting.result(10) == "2"
