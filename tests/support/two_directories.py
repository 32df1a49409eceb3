"""What two coordinators on one store must get right. A subclass gives the store's `url`."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from graphlib import TopologicalSorter

import pytest

from tests.support.listed import add_holders, announce, join, listing, record
from tests.support.store_contract import Opening
from tests.support.waiting import eventually
from weightwire.coordinator.directory import Directory
from weightwire.fabric.swarm import FEEDS
from weightwire.fabric.swarm_excerpts import FEW_MEMBERS
from weightwire.protocol import coordinator_pb2 as pb

RECORD = record("m")
Outcome = pb.AnnounceReply


def found(directory, **fields):
    return directory.find(pb.FindRequest(name=RECORD.name, **fields)).version


def rank(number, world_size, content=None, name=None):
    place = pb.Rank(number=number, world_size=world_size, run="a", content=content or f"c{number}")
    return listing(name or f"rank-{number}", rank=place)


def follow(directory, revision, **state):
    follower = pb.Follower(client_id="worker", model="m", revision=revision, **state)
    directory.follow(pb.FollowRequest(followers=[follower]))


def at_once(work, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, items))


def before_next_write(monkeypatch, store, prefix, action):
    swap, due = store.swap, [action]

    def late(key, *rest):
        if due and key.startswith(prefix):
            due.pop()()
        return swap(key, *rest)

    monkeypatch.setattr(store, "swap", late)


class TwoDirectories(Opening):
    @pytest.fixture
    def both(self, opened):
        return [Directory(opened(), 600) for _ in range(2)]

    def test_a_large_version_follows_what_the_other_writes(self, both):
        one, other = both
        add_holders(one, RECORD, FEW_MEMBERS + 2)
        few = found(other, few=True)
        assert (len(few.holders), few.omitted) == (8, FEW_MEMBERS - 6)

        def loads():
            return {holder.id: holder.load for holder in found(other).holders}

        stamp = announce(one, RECORD, listing("late", whole=True)).record.stamp
        claim = pb.Claim(name=RECORD.name, holder_id="holder-1", stamp=stamp)
        assert not one.heartbeat(pb.HeartbeatRequest(claims=[claim], load=1)).forgotten
        eventually(lambda: "late" in loads() and loads()["holder-1"] == 1)
        one.withdraw(pb.WithdrawRequest(claims=[claim]))
        eventually(lambda: "holder-1" not in loads())

        one.retire(pb.RetireRequest(model="m", version="1", request_id="r"))
        announce(one, RECORD, listing("again", whole=True))
        assert loads().keys() == {"again"}

    def test_readers_seated_by_both_read_only_from_earlier_ones(self, both):
        add_holders(both[0], RECORD, 1)
        chance = random.Random(0)
        readers = [listing(f"r{n}", f"r{chance.randrange(4)}") for n in range(2 * FEW_MEMBERS)]
        at_once(lambda n: join(both[n % 2], RECORD, readers[n]), range(FEW_MEMBERS))

        def listed(directory):
            return {r.id: r.reading for r in directory.list(pb.ListRequest()).versions[0].readers}

        eventually(lambda: all(len(listed(each)) == FEW_MEMBERS for each in both))
        later = range(FEW_MEMBERS, len(readers))
        replies = at_once(lambda n: join(both[n % 2], RECORD, readers[n]), later)
        assert len(replies[-1].members) < FEW_MEMBERS
        assert replies[-1].rest_seconds > 0
        seats = eventually(lambda: len(seats := listed(both[0])) == len(readers) and seats)
        TopologicalSorter({name: list(seat.sources) for name, seat in seats.items()}).prepare()
        for seat in seats.values():
            assert sum(seat.sources.values()) == FEEDS
            assert all(list(seats[s].key) < list(seat.key) for s in seat.sources if s in seats)

    def test_ranks_that_arrive_at_both_make_one_record(self, both):
        replies = at_once(lambda n: announce(both[n % 2], RECORD, rank(n, 8)), range(8))
        assert len({r.record.stamp for r in replies if r.outcome == Outcome.ACCEPTED}) == 1
        (version,) = both[1].list(pb.ListRequest()).versions
        assert sorted(holder.rank.number for holder in version.holders) == list(range(8))

    def test_of_two_that_claim_one_rank_together_the_later_is_refused(self, both, monkeypatch):
        def rival():
            assert announce(both[1], RECORD, rank(0, 2, "x", "rival")).outcome == Outcome.INCOMPLETE

        before_next_write(monkeypatch, both[0]._store, "ranks/", rival)
        assert announce(both[0], RECORD, rank(0, 2)).outcome == Outcome.RIVALLED

    def test_a_rank_that_withdraws_as_the_other_completes_is_not_listed(self, both, monkeypatch):
        announce(both[1], RECORD, first := rank(0, 2))
        farewell = pb.WithdrawRequest()
        farewell.claims.add(name=RECORD.name, holder_id=first.id, rank=first.rank)
        before_next_write(
            monkeypatch, both[0]._store, "holders/", lambda: both[1].withdraw(farewell)
        )
        announce(both[0], RECORD, rank(1, 2))
        assert [holder.id for holder in found(both[1]).holders] == ["rank-1"]

    def test_versions_published_through_both_have_stamps_in_order(self, both):
        turns = zip(range(6), itertools.cycle(both))
        stamps = [announce(d, record("m", str(n)), listing("h")).record.stamp for n, d in turns]
        assert stamps == sorted(set(stamps))
        together = at_once(lambda n: announce(both[n % 2], RECORD, rank(n, 99)).since, range(8))
        assert len(set(together)) == 8
        assert min(together) > stamps[-1]

    def test_no_answer_reads_all_that_was_ever_retired(self, both, monkeypatch):
        one, other = both
        for version in "123":
            announce(one, record("m", version), listing("h"))
        for version in "13":
            one.retire(pb.RetireRequest(model="m", version=version, request_id="r"))
        listed, list_ = [], other._store.list
        monkeypatch.setattr(other._store, "list", lambda key: listed.append(key) or list_(key))
        assert other.next(pb.NextRequest(model="m", after="1")).record.name.version == "2"
        assert len(other.list(pb.ListRequest()).versions) == 1
        assert listed
        assert not [key for key in listed if key.startswith(("tombstones", "stamps"))]

    def test_a_retirement_with_no_id_is_never_taken_for_a_repeat(self, both):
        for directory in both:
            announce(directory, RECORD, listing("h"))
            directory.retire(pb.RetireRequest(model="m", version="1"))
            assert not directory.list(pb.ListRequest()).versions

    def test_the_latest_word_of_a_follower_counts_wherever_it_was_said(self, both):
        one, other = both
        stamp = announce(one, RECORD, listing("h")).record.stamp
        request = pb.TallyRequest(claim=pb.Claim(name=RECORD.name, stamp=stamp))
        follow(one, 1, wanted=[RECORD.name])
        eventually(lambda: other.tally(request).awaited == ["worker"])
        follow(one, 2, finished=[stamp])
        assert other.tally(request).done
        follow(other, 1, wanted=[RECORD.name])
        assert other.tally(request).done
