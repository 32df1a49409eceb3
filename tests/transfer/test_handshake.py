"""The bounded handshake: who is dialled, how often, for how long, and what the error says."""

import itertools
import re
import threading
from collections import defaultdict

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.dialling import (
    FOREVER,
    address_of,
    forward_to,
    hang_up,
    in_background,
    procrastinate,
    relist,
    stall,
    trickle,
)
from tests.support.layouts import assert_same_bytes, blank_like, untouched
from tests.support.waiting import eventually
from weightwire.transfer.reading import dialer

# So small that a source is read over one connection.
WEIGHTS = {name: layouts.noise((1000,), seed=n) for n, name in enumerate("abc")}
NEAR, FAR = "zone=z1,rack=r1", "zone=z2,rack=r2"
MALFORMED = ["nonsense", "127.0.0.1", "127.0.0.1:70000", "[::1", "http://127.0.0.1:1"]


@pytest.fixture(scope="module")
def coordinator():
    with ww.serve() as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def server(coordinator):
    return coordinator.address


@pytest.fixture
def no_hedging(monkeypatch):
    """Or a busy machine makes a source look late, and another is rightly dialled beside it."""
    monkeypatch.setattr(dialer, "_HEDGE_SECONDS", FOREVER)


class Listed:
    """A real holder that is listed at a front, which at first forwards to it."""

    def __init__(self, coordinator, front, client, holding):
        self._coordinator, self._front, self._holding = coordinator, front, holding
        self.real_address = address_of(client)
        self.forward = forward_to(self.real_address)
        self.put_behind(self.forward)

    def put_behind(self, *manners, **options):
        self.front = self._front(*manners, **options)
        self.list_at(self.front.address)
        return self.front

    def list_at(self, address):
        relist(self._coordinator, self._holding, address=address)


@pytest.fixture
def whole(coordinator, connect, front, model):
    def hold(name="whole", weights=WEIGHTS, **settings):
        client = connect(name=name, **settings)
        return Listed(coordinator, front, client, client.publish(model, "1", weights))

    return hold


@pytest.fixture
def parts(coordinator, connect, front, model):
    """A holder for each tensor, and nobody who has them all."""
    clients = {name: connect(name=f"has-{name}") for name in WEIGHTS}
    with connect().publish(model, "1", WEIGHTS):
        held = {n: c.pull(model, "1", blank_like(only(n))) for n, c in clients.items()}
    return [Listed(coordinator, front, clients[name], held[name]) for name in WEIGHTS]


class Reader:
    """Every bound is far beyond the watchdog, unless the test sets it."""

    def __init__(self, connect, model, **settings):
        bounds = dict.fromkeys(("timeout", "dial_timeout", "stall_timeout"), FOREVER)
        self.client = connect(transport="tcp", topology=NEAR, **bounds | settings)
        self.allowed = defaultdict(list)  # By address, the seconds that each attempt was given.
        self._model, tcp = model, self.client._node.transports["tcp"]

        def dial(holder, patience, dial=tcp.dial):
            self.allowed[holder.address].append(patience)
            return dial(holder, patience)

        tcp.dial = dial

    def pull(self, weights=WEIGHTS):
        holding = self.client.pull(self._model, "1", blank_like(weights), serve=False)
        assert_same_bytes(holding.tensors, weights)
        return holding.report

    def pulling(self):
        return in_background(self.client, self.pull)

    def fail(self):
        into = blank_like(WEIGHTS)
        with pytest.raises(ww.Unavailable) as caught:
            self.client.pull(self._model, "1", into, serve=False)
        assert untouched(into)
        return str(caught.value)


@pytest.fixture
def reader(connect, model):
    return lambda **settings: Reader(connect, model, **settings)


def only(names):
    return {name: WEIGHTS[name] for name in names}


def names_in(report):
    return sorted(source.name for source in report.sources)


def connections(holders):
    return [holder.front.connections for holder in holders]


def test_of_many_holders_only_the_one_that_is_read_is_dialled(whole, reader, no_hedging):
    holders = {name: whole(name) for name in ("h1", "h2", "h3", "h4", "h5")}
    (chosen,) = names_in(reader().pull())
    assert connections(holders.values()) == [name == chosen for name in holders]


def test_the_sources_of_a_stripe_are_dialled_together_and_no_others(whole, reader, no_hedging):
    weights, barrier = layouts.plain(count=5), threading.Barrier(2, timeout=20)

    def meet_once():
        if not met.is_set():
            barrier.wait()
            met.set()

    met = threading.Event()
    for name in ("near-1", "near-2"):
        holder = whole(name, weights, topology=NEAR)
        holder.put_behind(forward_to(holder.real_address, after=meet_once))
    far = whole("far", weights, topology=FAR)
    reader(timeout=30).pull(weights)
    assert met.is_set()
    assert far.front.connections == 0


def test_holders_of_parts_that_are_not_wanted_are_not_dialled(parts, reader, no_hedging):
    assert names_in(reader().pull(only("b"))) == ["has-b"]
    assert connections(parts) == [0, 1, 0]


def test_a_holder_that_is_known_to_have_nothing_of_use_is_not_dialled(parts, reader, no_hedging):
    """A listing has only the digest of a manifest, so the reader must have met it before."""
    pulling = reader()
    pulling.pull()
    pulling.client._node.connections.close()  # So that asking a holder takes a connection.
    assert names_in(pulling.pull(only("ab"))) == ["has-a", "has-b"]
    assert connections(parts) == [2, 2, 1]


def test_the_holders_of_parts_are_dialled_together(parts, reader, no_hedging):
    barrier = threading.Barrier(len(parts), timeout=20)
    for part in parts:
        part.put_behind(forward_to(part.real_address, after=barrier.wait))
    assert names_in(reader(timeout=30).pull()) == ["has-a", "has-b", "has-c"]
    assert connections(parts) == [1, 1, 1]


def test_an_answer_does_not_extend_the_total(parts, reader):
    """Attempts are cut to what remains, so those at a failing holder show the clock."""
    _, late, failing = parts
    answer, pulling = threading.Event(), reader(dial_timeout=2 * FOREVER, dial_backoff=0.01)
    late.put_behind(forward_to(late.real_address, after=answer.wait))
    attempts = pulling.allowed[failing.put_behind(hang_up).address]
    with pulling.pulling() as pull:
        eventually(lambda: len(attempts) >= 5)
        answer.set()
        enough = len(attempts) + 3
        eventually(lambda: len(attempts) >= enough)
        failing.front.switch_to(failing.forward)
        pull.result()
    assert attempts[0] <= FOREVER
    assert all(later < earlier for earlier, later in itertools.pairwise(attempts)), attempts


@pytest.mark.parametrize("manner", [stall, trickle, procrastinate])
def test_the_total_is_timeout_whatever_a_peer_sends(whole, reader, manner):
    whole().put_behind(manner)
    assert "0 of 1 sources answered" in reader(timeout=0.5).fail()


def test_an_attempt_is_cut_to_what_remains_even_below_a_second(whole, reader):
    address, pulling = whole().put_behind(stall).address, reader(timeout=0.3)
    pulling.fail()
    assert 0 < max(pulling.allowed[address]) <= 0.3


@pytest.mark.parametrize("manner", [stall, trickle])
def test_each_attempt_gets_dial_timeout_and_then_another_is_made(whole, reader, manner):
    holder, pulling = whole(), reader(dial_timeout=0.2, dial_backoff=0.01)
    front = holder.put_behind(manner, manner, holder.forward)
    report = pulling.pull()
    assert front.connections >= 3
    assert set(pulling.allowed[front.address]) == {0.2}
    assert "0.2 s" in report.fallbacks[0]


def test_a_peer_that_refuses_is_retried_until_it_listens(whole, reader):
    holder, pulling = whole(), reader(dial_backoff=0.01)
    attempts = pulling.allowed[holder.put_behind().address]
    with pulling.pulling() as pull:
        eventually(lambda: len(attempts) >= 3)
        holder.front.open(holder.forward)
        assert "refused" in pull.result().fallbacks[0]


@pytest.mark.parametrize("manners", [(), (stall,)], ids=["refuses", "stalls"])
def test_a_retry_waits_for_dial_backoff(whole, reader, manners):
    whole().put_behind(*manners)
    assert "(1 attempt," in reader(timeout=0.4, dial_timeout=0.05, dial_backoff=FOREVER).fail()


def test_the_backoff_grows(whole, reader):
    """There is room for 8 attempts with pauses that double, and for 50 with even ones."""
    address, pulling = whole().put_behind().address, reader(timeout=0.5, dial_backoff=0.01)
    pulling.fail()
    assert len(pulling.allowed[address]) <= 15


@pytest.mark.parametrize("manners", [(), (stall,)], ids=["refuses", "stalls"])
def test_a_bad_first_choice_does_not_hold_up_the_second(whole, reader, manners):
    bad = whole("bad", topology=NEAR).put_behind(*manners)
    whole("good", topology=FAR)
    pulling = reader(dial_backoff=FOREVER)
    assert names_in(pulling.pull()) == ["good"]
    assert len(pulling.allowed[bad.address]) == 1


def test_one_is_retried_while_another_stalls_and_one_that_answered_is_left_alone(parts, reader):
    _, slow, flaky = parts
    answer = threading.Event()
    slow.put_behind(forward_to(slow.real_address, after=answer.wait))
    flaky.put_behind(hang_up, hang_up, hang_up, forward_to(flaky.real_address, after=answer.set))
    reader(dial_backoff=0.01).pull()
    assert connections(parts) == [1, 1, 4]


@pytest.mark.parametrize("address", [*MALFORMED, ""])
def test_a_malformed_or_missing_address_fails_at_once_and_alone(whole, reader, address):
    why = "its address is malformed" if address else "it has no address"
    whole("bad", topology=NEAR).list_at(address)
    assert re.search(f"0 of 1 sources answered; bad.*{why}", reader().fail())
    whole("good", topology=FAR)
    report = reader(dial_backoff=FOREVER).pull()
    assert names_in(report) == ["good"]
    assert why in report.fallbacks[0]


def test_the_error_counts_those_that_answered_and_tells_of_the_other(parts, reader):
    address, pulling = parts[2].put_behind().address, reader(timeout=1.5)
    error = pulling.fail()
    assert "2 of 3 sources answered" in error
    attempts = re.search(rf"has-c at {address} \((\d+) attempts\b.*Connection refused", error)
    assert int(attempts[1]) == len(pulling.allowed[address])
    assert "has-a" not in error
    assert "has-b" not in error
    assert connections(parts[:2]) == [1, 1]


def test_the_error_gives_each_its_own_attempts_and_last_error(parts, reader):
    parts[1].list_at("nonsense")
    front = parts[2].put_behind(hang_up, lambda _, sock: sock.sendall(b"HTTP/1.1 400 " * 10))
    tally, *stories = reader(timeout=1.5, dial_backoff=0.01).fail().split("; ")
    malformed, stranger = sorted(stories)
    assert "1 of 3 sources answered" in tally
    assert re.match(r"has-b at nonsense \(1 attempt\b.*malformed", malformed)
    assert re.match(rf"has-c at {front.address} \(2 attempts.*not a weightwire holder", stranger)
    assert "closed" not in stranger


@pytest.mark.parametrize("form", ["[::1]:{}", "::1:{}"])
def test_an_address_may_be_ipv6_bracketed_or_not(whole, reader, form):
    holder = whole()
    front = holder.put_behind(holder.forward, host="::1")
    holder.list_at(form.format(front.port))
    reader(timeout=1.50).pull()
    assert front.connections == 1
