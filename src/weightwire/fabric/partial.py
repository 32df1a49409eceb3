"""Whom to dial when nobody is known to have all that a reader wants. Pure.

A listing gives only the digest of a manifest. Holders with one manifest are alike, so one of each
is enough, and none where the manifest is already known to be of no use.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

from weightwire.fabric.swarm import Swarm, is_complete
from weightwire.protocol.coordinator_pb2 import Holder


def worth_dialling(
    reader: Holder,
    swarm: Swarm,
    in_hand: Collection[str],
    shunned: Collection[str],
    may_help: Callable[[bytes], bool],
    *,
    anyone_will_do: bool,
) -> list[Holder]:
    """`in_hand` are open or being dialled. Any holder can give the catalog, even a useless one."""
    alike = defaultdict(list)
    for holder in swarm.members.values():
        if is_complete(holder) and holder.id not in shunned:
            alike[holder.manifest].append(holder)
    untaken = [d for d, group in alike.items() if not any(h.id in in_hand for h in group)]
    manifests = list(filter(may_help, untaken))
    if anyone_will_do and not manifests and len(untaken) == len(alike):
        manifests = untaken[:1]
    best = (swarm.choose(reader, 1, (), alike[manifest]) for manifest in manifests)
    return [swarm.members[holder_id] for picks in best for holder_id in picks]
