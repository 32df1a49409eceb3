"""No coordinator: readers ask whoever answers at the addresses of `peers`."""

import socket
import time

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.commands import running
from tests.support.dialling import (
    FOREVER,
    address_of,
    forward_to,
    hang_up,
    in_background,
    stall,
    trickle,
)
from tests.support.files import write_checkpoint
from tests.support.layouts import assert_same_bytes, blank_like
from tests.support.waiting import eventually, free_port
from weightwire import addresses

WEIGHTS = {name: layouts.noise((1000,), seed=n) for n, name in enumerate("abc")}
OTHERS = {name: layouts.noise((1000,), seed=10 + n) for n, name in enumerate("abc")}
PATIENT = dict.fromkeys(("timeout", "dial_timeout", "stall_timeout"), FOREVER)


@pytest.fixture
def server(front):
    """Where a coordinator would be. No test here may dial it."""
    nobody = front(hang_up)
    yield nobody.address
    assert nobody.connections == 0


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """All the names that there are, each with a function that gives its addresses."""
    known = {}

    def resolve(host):
        if found := [host] if addresses.is_ip(host) else known.get(host, list)():
            return found
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(addresses, "resolve", resolve)
    return known


@pytest.fixture
def peer(connect, front):
    """A client of the given clients, fronts or addresses. With none, its one peer refuses."""

    def start(*peers, **settings):
        listed = [
            address_of(p) if isinstance(p, ww.Client) else getattr(p, "address", p)
            for p in peers or [front()]
        ]
        return connect(peers=listed, **{"host": "127.0.0.1", **settings})

    return start


@pytest.fixture
def holder(peer):
    def start(name="holder", version="1", weights=WEIGHTS, variant="", **settings):
        client = peer(name=name, **settings)
        client.publish("m", version, weights, variant=variant)
        return client

    return start


@pytest.fixture
def parts(peer, holder):
    """A holder for each tensor, and nobody who has them all."""
    with holder() as publisher:
        clients = {name: peer(publisher, name=f"has-{name}") for name in WEIGHTS}
        for name, client in clients.items():
            client.pull("m", "1", blank_like({name: WEIGHTS[name]}))
    return list(clients.values())


def sources_of_pull(client, weights=WEIGHTS, **options):
    holding = client.pull("m", "1", blank_like(weights), **options)
    assert_same_bytes(holding.tensors, weights)
    return sorted(source.name for source in holding.report.sources)


def round_robin(*clients, **options):
    return [forward_to(address_of(client), **options) for client in clients]


def test_publish_describe_and_pull(peer, transport):
    publisher = peer(name="publisher", transport=transport, host=None)
    publisher.publish("m", "1", WEIGHTS, metadata={"step": 7})
    reader = peer(publisher, transport=transport, host=None)
    info = reader.describe("m", "1")
    assert (info.holders, info.nbytes, info.metadata) == (1, 12_000, {"step": 7})
    assert info.tensors == dict.fromkeys("abc", ((1000,), "float32"))
    holding = reader.pull("m", "1")
    assert_same_bytes(holding.tensors, WEIGHTS)
    assert [(s.name, s.transport) for s in holding.report.sources] == [("publisher", transport)]


def test_load_uses_storage_when_nobody_is_there_and_then_serves(peer, tmp_path):
    folder, first = write_checkpoint(tmp_path, WEIGHTS), peer(name="first")
    assert [source.name for source in first.load(folder).report.sources] == ["storage"]
    holding = peer(first).load(folder)
    assert [source.name for source in holding.report.sources] == ["first"]
    assert_same_bytes(holding.tensors, WEIGHTS)


def test_seed(peer, server, tmp_path, monkeypatch):
    folder, port = write_checkpoint(tmp_path, WEIGHTS), free_port()
    address = f"127.0.0.1:{port}"
    monkeypatch.setenv("WEIGHTWIRE_PEERS", address)  # Itself, as in a Service.
    with running("seed", folder, "--port", port, "--server", server) as seed:
        (folder / "model.safetensors").unlink()
        holding = peer(address).pull(seed["model"], seed["version"], serve=False)
    assert [source.address for source in holding.report.sources] == [address]
    assert_same_bytes(holding.tensors, WEIGHTS)


@pytest.mark.parametrize("right", [0, 1, 2])
def test_every_address_of_a_name_is_asked(peer, holder, names, right):
    ips, port = ["127.0.0.2", "127.0.0.3", "127.0.0.4"], free_port()
    names["pods.test"] = lambda: ["127.0.0.5", *ips]  # Nothing listens at the first.
    for n, ip in enumerate(ips):
        holder(ip, *(("1", WEIGHTS) if n == right else ("2", OTHERS)), host=ip, port=port)
    assert sources_of_pull(peer(f"pods.test:{port}")) == [ips[right]]


def test_only_so_many_addresses_are_asked(peer, names, monkeypatch):
    monkeypatch.setattr("weightwire.transfer.discovery.peer_directory._MAX_ADDRESSES", 2)
    names["pods.test"] = lambda: ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
    with pytest.raises(ww.Unavailable, match="0 of 2 peers answered"):
        peer(f"pods.test:{free_port()}").describe("m", "1", timeout=1)


def test_a_name_is_resolved_again_until_a_holder_stands_under_it(peer, holder, names):
    port = free_port()
    holder("old", "0", OTHERS, host="127.0.0.2", port=port)
    holder("new", host="127.0.0.3", port=port)
    answers = iter([[], ["127.0.0.2"]])
    names["pods.test"] = lambda: next(answers, ["127.0.0.2", "127.0.0.3"])
    assert sources_of_pull(peer(f"pods.test:{port}", dial_backoff=0.01)) == ["new"]


@pytest.mark.parametrize("form", ["[::1]:{}", "::1:{}"])
def test_a_peer_may_be_ipv6_bracketed_or_not(peer, holder, form):
    port = addresses.parse_address(address_of(holder(host="::1"))).port
    assert sources_of_pull(peer(form.format(port), transport="tcp")) == ["holder"]


@pytest.mark.parametrize("wrong", [{"version": "2"}, {"variant": "rank1"}], ids=str)
def test_a_balancer_is_redialled_past_the_wrong_version_or_rank(peer, holder, front, wrong):
    others = [holder("wrong", weights=OTHERS, **{"variant": "rank0", **wrong}) for _ in range(3)]
    balancer = front(*round_robin(*others, holder("right", variant="rank0")))
    reader = peer(balancer, transport="tcp", dial_backoff=FOREVER)
    assert sources_of_pull(reader, variant="rank0") == ["right"]
    assert balancer.connections >= 4


def test_a_balancer_is_redialled_past_a_backend_that_is_down(peer, holder, front):
    balancer = front(hang_up, stall, *round_robin(holder()))
    assert sources_of_pull(peer(balancer, dial_timeout=0.2, dial_backoff=0.01)) == ["holder"]


def test_parts_behind_a_balancer_are_put_together(peer, parts, front):
    reader = peer(front(*round_robin(*parts)), transport="tcp")
    assert sources_of_pull(reader) == ["has-a", "has-b", "has-c"]


def test_the_holder_of_a_part_is_heard_though_others_always_answer_sooner(peer, parts, front):
    distant = front(*round_robin(parts[2], after=lambda: time.sleep(0.25)))
    assert sources_of_pull(peer(*parts[:2], distant)) == ["has-a", "has-b", "has-c"]


def test_bad_peers_do_not_hold_up_a_good_one(peer, holder, front):
    stalled, trickling = front(stall), front(trickle)

    def after_the_bad():
        eventually(lambda: stalled.connections and trickling.connections)

    good = front(*round_robin(holder(), after=after_the_bad))
    reader = peer(stalled, trickling, front(), "nowhere.test:1", good, **PATIENT)
    assert sources_of_pull(reader) == ["holder"]


@pytest.mark.parametrize(("manner", "dials"), [("hangs up", 3), ("holds nothing", 20)])
def test_a_holder_that_appears_late_is_found(peer, front, manner, dials):
    """A front that answers is taken for a balancer, so each round dials it many times."""
    late = peer(name="late")
    door = front(hang_up) if manner == "hangs up" else front(*round_robin(late))
    reader = peer(door, dial_backoff=0.01)
    with in_background(reader, sources_of_pull, reader) as pull:
        eventually(lambda: door.connections >= dials)
        late.publish("m", "1", WEIGHTS)
        door.switch_to(*round_robin(late))
        assert pull.result() == ["late"]


def test_a_finished_reader_is_the_next_source(peer, holder):
    with holder("publisher") as publisher:
        first = peer(publisher, name="first")
        second = peer(publisher, first)
        assert sources_of_pull(first) == ["publisher"]
    assert sources_of_pull(second) == ["first"]


def test_of_two_publications_of_a_name_only_one_is_read(peer, holder):
    reader = peer(holder("old", weights=OTHERS), holder("new"))
    holding = reader.pull("m", "1")
    (source,) = holding.report.sources
    assert_same_bytes(holding.tensors, {"old": OTHERS, "new": WEIGHTS}[source.name])


@pytest.mark.parametrize(("theirs", "ours"), [("right", "wrong"), ("right", None), (None, "right")])
def test_a_wrong_token_is_told_at_once(peer, holder, theirs, ours):
    with pytest.raises(ww.Unauthorized, match="WEIGHTWIRE_TOKEN"):
        peer(holder(token=theirs), token=ours, **PATIENT).pull("m", "1")


def test_a_peer_with_another_token_does_not_hide_one_whose_name_is_slow(peer, holder, names):
    port = addresses.parse_address(address_of(holder(token="ours"))).port
    names["slow.test"] = lambda: time.sleep(0.25) or ["127.0.0.1"]
    reader = peer(holder("stranger", token="theirs"), f"slow.test:{port}", token="ours")
    assert sources_of_pull(reader) == ["holder"]


def test_with_nobody_there_the_error_tells_of_each_address(peer, front):
    refusing, stalled = front(), front(stall)
    with pytest.raises(ww.Unavailable, match=r"0 of 3 peers answered.*`peers`") as caught:
        peer(refusing, stalled, "nowhere.test:1", **PATIENT).pull("m", "1", timeout=1)
    caught.match(rf"{refusing.address} \(\d+ attempts?\): it cannot be dialled")
    caught.match(rf"{stalled.address} \(1 attempt\): it (gave no answer|was silent)")
    caught.match(r"nowhere\.test:1 \(\d+ attempts?\): it does not resolve")


def test_a_version_that_no_peer_holds_is_not_found(peer, holder):
    with pytest.raises(ww.NotFound, match=r"Nobody has.*`peers`"):
        peer(holder(version="2")).pull("m", "1", timeout=1)


@pytest.mark.parametrize(
    ("verb", "arguments"), [("versions", ["m"]), ("wait", ["m"]), ("retire", ["m", "1"])]
)
def test_verbs_that_need_a_coordinator_say_so(peer, holder, verb, arguments):
    with pytest.raises(ww.InvalidInput, match=f"`{verb}` needs a coordinator"):
        getattr(peer(holder(), **PATIENT), verb)(*arguments)
