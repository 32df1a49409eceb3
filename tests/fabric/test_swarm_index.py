"""The columns must say what the members themselves do, however they came to be."""

from hypothesis import given
from hypothesis import strategies as st

import tests.support.strategies  # noqa: F401
from tests.fabric.test_swarm import depths
from tests.support.swarms import Fleet, holder, reader
from weightwire.fabric.swarm import FEEDS, Swarm, seated, suffices
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS, members_for, some_holders
from weightwire.fabric.swarm_index import SwarmIndex
from weightwire.fabric.swarm_members import distance_to, is_complete

_places = st.dictionaries(st.sampled_from(["zone", "rack", "host", "numa"]), st.sampled_from("ab"))
_joins = st.tuples(st.just("join"), _places, st.booleans(), st.sampled_from([b"", b"x"]))
_others = st.tuples(st.sampled_from(["leave", "finish", "advance", "avoid"]), st.integers(0, 99))


@given(st.lists(st.tuples(_places, st.sampled_from("mn")), min_size=2, max_size=6))
def test_distances_are_those_of_the_topology(hosts):
    members = [reader(str(n), **place) for n, (place, _) in enumerate(hosts)]
    for member, (_, machine) in zip(members, hosts, strict=True):
        member.machine = machine
    index = SwarmIndex(members)
    far = index.distances(members[0])[index.rows_of(member.id for member in members)]
    assert far.tolist() == [distance_to(members[0], member) for member in members]


@given(st.lists(_joins | _joins | _others, max_size=25))
def test_a_swarm_that_is_kept_current_chooses_as_a_new_one_does(events):
    swarm = Swarm([holder("source", rack="a")])
    for number, (kind, *details) in enumerate(events):
        readers = list(swarm.readers())
        if kind == "join":
            newcomer = reader(str(number), "balanced", *details[1:], **details[0])
            expected = Swarm(swarm.members.values()).seat(newcomer, number + 1)
            assert swarm.seat(newcomer, number + 1) == expected
            assert all(suffices(newcomer, swarm.members[name]) for name in expected.picks)
        elif readers:
            old = readers[details[0] % len(readers)]
            new = seated(old, old.reading.key, dict(old.reading.sources))
            if kind == "advance":
                new.reading.verified_bytes = 500
            elif kind == "avoid":
                new.reading.avoided[:] = [readers[0].id]
            elif kind == "finish":
                new.ClearField("reading")
            swarm.remove(old.id) if kind == "leave" else swarm.put(new)
        index, expected = swarm._index, depths(Fleet(*swarm.members.values()).picks())
        assert index.depths()[index.rows_of(swarm.members)].tolist() == [
            expected.get(name, 0) for name in swarm.members
        ]


def many_holders(manifests):
    holders = [holder(f"h{n}", 0, rack=f"r{n // 10}") for n in range(3 * FEW_MEMBERS)]
    for number, each in enumerate(holders):
        each.whole, each.manifest = len(manifests) == 1, manifests[number % len(manifests)]
    return Swarm(holders)


def test_a_few_of_each_manifest_take_turns():
    swarm = many_holders([b"x", b"y"])
    turns = [some_holders(swarm) for _ in range(12)]
    assert all([h.manifest for h in turn] == [b"x"] * 8 + [b"y"] * 8 for turn in turns)
    assert {each.id for turn in turns for each in turn} == swarm.members.keys()


def test_a_reader_that_nobody_suffices_for_is_told_of_the_nearest_of_each_manifest():
    swarm = many_holders([b"x", b"y"])
    swarm.seat(reader("new", manifest=b"z", rack="r7"), 1)
    told = members_for(swarm, swarm.members["new"], wants_choice=False, of_storage=False)
    assert len(told) == 16
    assert {f"h{n}" for n in range(70, 80)} <= {each.id for each in told}


def test_what_a_reader_is_told_is_enough_to_replace_its_sources():
    swarm = many_holders([b""])
    for number in range(20):
        swarm.seat(reader(f"r{number}", rack="far"), number + 1)
    me = swarm.members["r19"]
    picks, told = (
        dict(me.reading.sources),
        members_for(swarm, me, wants_choice=False, of_storage=False),
    )
    assert len(told) < 20
    assert Swarm(told).repair(me, picks, picks) == swarm.repair(me, picks, picks) == {"r17": FEEDS}

    me.reading.avoided[:] = [name for name in swarm.members if name != "h5" and name != me.id]
    told = members_for(swarm, me, wants_choice=True, of_storage=False)
    assert Swarm(told).repair(me, picks, me.reading.avoided) == {"h5": FEEDS}
    assert sum(map(is_complete, told)) < 20
