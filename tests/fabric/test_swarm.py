import random
from collections import Counter
from graphlib import TopologicalSorter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.support.strategies  # noqa: F401
from tests.support.swarms import Fleet, holder, reader
from weightwire.fabric.swarm import FEEDS, MAX_DEPTH, Swarm, may_read
from weightwire.fabric.swarm_members import is_complete
from weightwire.settings import SELECTORS


def depths(picks):
    found = {}
    for name in TopologicalSorter(picks).static_order():  # Raises on a cycle.
        found[name] = max((found[source] + 1 for source in picks.get(name, ())), default=0)
    return found


def feeds(picks):
    return sum(map(Counter, picks.values()), Counter())


def test_a_few_readers_make_a_chain():
    fleet = Fleet(holder("0"))
    for n in range(1, MAX_DEPTH + 1):
        assert fleet.join(reader(str(n))) == {str(n - 1): FEEDS}


def test_many_readers_stay_shallow_at_the_price_of_one_more_feed():
    fleet = Fleet(holder("source"))
    for n in range(300):
        fleet.join(reader(str(n)))
    assert max(depths(fleet.picks()).values()) == MAX_DEPTH
    assert max(feeds(fleet.picks()).values()) == FEEDS + 1


def test_only_readers_of_one_manifest_relay_to_each_other():
    fleet = Fleet(holder("source"))
    for n in range(6):
        fleet.join(reader(str(n), manifest=b"%d" % (n % 2)))
    assert [set(p) for p in fleet.picks().values()] == [{"source"}] * 2 + [{n} for n in "0123"]


def test_a_reader_that_does_not_serve_gives_way_to_one_that_does():
    fleet = Fleet(holder("source"))
    fleet.join(reader("leaf", serves=False))
    fleet.join(reader("relay"))
    assert fleet.picks() == {"leaf": {"relay": FEEDS}, "relay": {"source": FEEDS}}


def in_racks(racks):
    """Four racks make a block, and the source is in the first."""
    swarm = Swarm([holder("source", block="0", rack="0")])
    for n, rack in enumerate(racks):
        swarm.seat(reader(str(n), block=str(rack // 4), rack=str(rack)), n + 1)
    picks = Fleet(*swarm.members.values()).picks()
    for level in ("block", "rack"):
        where = {name: member.place[level] for name, member in swarm.members.items()}
        entering = Counter()
        for name, sources in picks.items():
            entering[where[name]] += sum(n for s, n in sources.items() if where[s] != where[name])
            assert all(may_read(swarm.members[name], swarm.members[s]) for s in sources)
        assert entering == Counter(dict.fromkeys(set(where.values()) - {"0"}, FEEDS))
    return picks


@given(st.lists(st.integers(0, 8), min_size=1, max_size=MAX_DEPTH))
def test_one_copy_enters_each_rack_at_full_rate_in_any_order_of_joining(racks):
    assert max(feeds(in_racks(racks)).values()) == FEEDS


@settings(max_examples=4)
@given(st.integers(0, 2**32), st.sampled_from([16, 32, 64]))
def test_many_racks_stay_shallow_in_any_order_of_joining(seed, per_rack):
    racks = [n // per_rack for n in range(512)]
    random.Random(seed).shuffle(racks)
    picks = in_racks(racks)
    assert max(depths(picks).values()) <= 1.5 * MAX_DEPTH
    assert max(feeds(picks).values()) <= FEEDS + 2


def test_a_rack_that_is_well_under_way_is_not_moved():
    swarm = Swarm([holder("source", rack="0")])
    for n in range(200):
        newcomer = reader(str(n), rack=str(n % 40))
        newcomer.reading.verified_bytes = 500
        assert not swarm.seat(newcomer, n + 1).moved


def test_a_reader_that_is_well_under_way_is_not_made_to_wait_for_a_newcomer():
    fleet = Fleet(holder("source", rack="a"))
    fleet.join(reader("far", rack="b"))
    fleet.members["far"].reading.verified_bytes = 500
    fleet.join(reader("near", rack="a"))
    assert fleet.picks() == {"far": {"source": FEEDS}, "near": {"source": FEEDS}}


@pytest.mark.parametrize(("dead", "heir"), [("2", "1"), ("12", "0")])
def test_the_next_survivor_inherits_the_sources_of_the_dead(dead, heir):
    fleet = Fleet(holder("0"))
    for name in "1234":
        fleet.join(reader(name))
    fleet.members["spare"] = holder("spare", 0)
    swarm = Swarm(fleet.members.values())
    assert swarm.repair(fleet.members["3"], {"2": FEEDS}, set(dead)) == {heir: FEEDS}


def test_a_newcomer_avoids_a_relay_that_its_reader_has_given_up_on():
    fleet = Fleet(holder("0"))
    for name in "12":
        fleet.join(reader(name))
    fleet.repick("2", {"0": FEEDS})
    fleet.members["2"].reading.avoided[:] = ["1"]
    assert fleet.join(reader("3")) == {"2": FEEDS}


_joins = st.tuples(
    st.just("join"),
    st.sampled_from(SELECTORS),
    st.booleans(),
    st.sampled_from([b"", b"x"]),
    st.sampled_from("abc"),
    st.sampled_from("pq"),
)
_others = st.tuples(st.sampled_from(["die", "finish", "forget"]), st.integers(0, 99))


@given(st.lists(_joins | _joins | _others, max_size=40))
def test_any_order_of_joins_and_deaths_leaves_no_cycle_and_nobody_unfed(events):
    """Each reader repairs by itself, from no more than it saw when it joined."""
    fleet, views, dead = Fleet(holder("source", rack="a")), {}, set()
    forgotten = {}
    for number, (kind, *details) in enumerate(events):
        readers = sorted(fleet.picks())
        if kind == "join":
            selector, serves, manifest, rack, host = details
            before = fleet.picks()
            fleet.join(reader(str(number), selector, serves, manifest, rack=rack, host=host))
            for name, picks in fleet.picks().items():
                if picks != before.get(name):
                    views[name] = Swarm(fleet.members.values())
        elif readers:
            name = readers[details[0] % len(readers)]
            member = fleet.members.pop(name)
            if kind == "die":
                dead.add(name)
            elif kind == "forget":  # By a coordinator that restarted.
                forgotten[name] = member
            elif member.transports:
                fleet.members[name] = holder(name, **member.place)
        for name, picks in fleet.picks().items():
            fleet.repick(name, views[name].repair(fleet.members[name], picks, dead))

        everyone = forgotten | fleet.members
        picks = Fleet(*everyone.values()).picks()
        depths(picks)
        for name, sources in fleet.picks().items():
            assert sum(sources.values()) == FEEDS
            assert dead.isdisjoint(sources)
            for source in map(everyone.get, sources):
                assert source.transports
                assert is_complete(source) or source.manifest == everyone[name].manifest
