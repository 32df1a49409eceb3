from collections import Counter

import pytest

from tests.support.swarms import Fleet, holder, reader
from weightwire.fabric import selectors
from weightwire.fabric.swarm import FEEDS
from weightwire.settings import SELECTORS


def chosen(holders, selector="balanced", name="me", pull="", **place):
    newcomer = reader(name, selector, **place)
    newcomer.id += pull
    return set(Fleet(*holders).join(newcomer))


def tally(holders, selector, **place):
    return Counter(s for n in range(200) for s in chosen(holders, selector, f"r{n}", **place))


def test_every_selector_of_the_setting_exists():
    assert set(SELECTORS) == selectors._SELECTORS.keys()


def test_random_ignores_load_and_place_and_changes_with_every_pull():
    holders = [holder("near", 0, rack="a"), holder("far", 1, rack="b")]
    picks = Counter(s for n in range(200) for s in chosen(holders, "random", pull=str(n), rack="a"))
    assert min(picks["near"], picks["far"]) > 70


def test_rendezvous_hash_spreads_readers_and_moves_only_those_of_a_source_that_goes():
    holders = [holder(name) for name in "abcd"]
    assert min(tally(holders, "rendezvous_hash")[name] for name in "abcd") > 30
    for name in (f"r{n}" for n in range(50)):
        before = chosen(holders, "rendezvous_hash", name)
        assert chosen(holders[::-1], "rendezvous_hash", name, pull="again") == before
        assert before in ({"d"}, chosen(holders[:3], "rendezvous_hash", name))


def test_load_aware_prefers_idle_to_unknown_to_busy_wherever_they_are():
    holders = [holder("idle", 0, rack="b"), holder("unknown"), holder("busy", 0.9, rack="a")]
    picks = tally(holders, "load_aware", rack="a")
    assert picks["idle"] > 2 * picks["unknown"] > picks["busy"] == 0


def test_topology_aware_takes_the_nearest_however_busy():
    holders = [
        holder("rack", 1, zone="z", rack="a"),
        holder("zone", 0, zone="z", rack="b"),
        holder("elsewhere", 0, zone="y", rack="a"),
    ]
    assert tally(holders, "topology_aware", zone="z", rack="a").keys() == {"rack"}
    assert tally(holders[1:], "topology_aware", zone="z", rack="a").keys() == {"zone"}


@pytest.mark.parametrize(
    ("near", "far", "winner"),
    [(0, 0, "near"), (0.2, 0, "near"), (None, 0, "near"), (0.7, 0, "far"), (0.9, 0.9, "near")],
)
def test_by_default_a_busy_neighbour_loses_to_an_idle_source_one_level_further(near, far, winner):
    holders = [holder("near", near, zone="z", rack="a"), holder("far", far, zone="z", rack="b")]
    assert chosen(holders, zone="z", rack="a") == {winner}


def test_by_default_unknown_is_not_idle():
    assert tally([holder("idle", 0), holder("unknown")], "balanced").keys() == {"idle"}


def test_by_default_equal_sources_share_a_reader():
    assert chosen([holder(name, 0) for name in "abcd"]) == set("abcd")


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_burst_does_not_herd(selector):
    fleet = Fleet(*(holder(f"h{n}", n / 20) for n in range(8)))
    feeds = Counter()
    for n in range(16):
        feeds.update(fleet.join(reader(f"r{n}", selector, serves=False)))
    assert set(feeds.values()) == {2 * FEEDS}
