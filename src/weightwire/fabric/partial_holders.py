"""Whom to dial when nobody is known to have all that a reader wants. No I/O.

A listing gives only the digest of a manifest. Holders with one manifest are alike, so one of each
is enough, and none where the manifest is already known to be of no use. Ranks are alike only if
their bytes are, and a few of those share the work.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from weightwire.fabric.swarm import FEEDS, Swarm
from weightwire.fabric.swarm_members import is_complete
from weightwire.protocol.coordinator_pb2 import Holder, Record

_ENOUGH_RANKS = 16  # With this many open, another replica adds a handshake and no speed.
_MANY_LATE, _MOST_AT_RANDOM = 3, 32


def worth_dialling(
    reader: Holder,
    record: Record,
    swarm: Swarm,
    in_hand: Collection[str],
    shunned: Collection[str],
    may_help: Callable[[bytes], bool],
    *,
    anyone_will_do: bool,
) -> list[Holder]:
    """`in_hand` are open or being dialled. Any holder can give the catalog, even a useless one."""
    alike: defaultdict[str | bytes, list[Holder]] = defaultdict(list)
    for holder in swarm.members.values():
        if is_complete(holder) and holder.id not in shunned:
            alike[holder.rank.content or holder.manifest].append(holder)
    groups, each = list(alike.values()), 1
    if record.shares and all(share.content in alike for share in record.shares):
        groups = [group for group in groups if group[0].HasField("rank")]
        each = max(min(FEEDS, _ENOUGH_RANKS // len(groups)), 1)

    chosen: list[Holder] = []
    for group in groups:
        spare = [holder for holder in group if holder.id not in in_hand]
        count = min(each - (len(group) - len(spare)), len(spare))
        if count > 0 and may_help(group[0].manifest):
            chosen += _best(reader, swarm, spare, count)
    if anyone_will_do and not chosen and not any(h.id in in_hand for g in groups for h in g):
        return _best(reader, swarm, groups[0], 1) if groups else []
    return chosen


def worth_a_try(
    swarm: Swarm,
    tried: Collection[str],
    lateness: Sequence[bool],
    may_help: Callable[[bytes], bool],
) -> list[Holder]:
    """More to dial, given which of the attempts under way are late.

    When a rack goes silent, the nearest are the worst to try, and one by one would take minutes.
    So as many are dialled at random as are late, which doubles them with each round.
    """
    late = sum(lateness)
    count = min(late, _MOST_AT_RANDOM) - (len(lateness) - late)
    if late < _MANY_LATE or count <= 0:
        return []
    members = swarm.members.values()
    spare = [h for h in members if is_complete(h) and h.id not in tried and may_help(h.manifest)]
    return random.sample(spare, min(count, len(spare)))


def _best(reader: Holder, swarm: Swarm, among: list[Holder], count: int) -> list[Holder]:
    if count == len(among):
        return among
    names: list[str] = []
    for _ in range(count):
        names += swarm.choose(reader, 1, names, among)
    return [swarm.members[name] for name in names]
