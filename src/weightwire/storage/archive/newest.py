"""Finding a model's newest version, at a cost that does not grow with how many it has.

A version gets a *pointer* before its commit. Its writer then removes all but the latest few, so a
version with no pointer is older than each of those. When none of them has a commit, all are listed.
"""

from contextlib import suppress

from weightwire.storage.archive import keys
from weightwire.storage.archive.records import Commit, Damaged
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import Retrier

KEPT = 4


def point_to(archive: Archive, commit: Commit, retrier: Retrier) -> None:
    if not commit.variant:
        # A copy of an archive may have lost its pointers, and this version may not be its newest.
        has_pointers = bool(_pointers(archive, commit.model, retrier))
        unmarked = None if has_pointers else newest(archive, commit.model, retrier)
        for each in filter(None, (unmarked, commit)):
            key = keys.of_pointer(each.model, each.version, each.stamp)
            archive.vault.put(key, [b"\n"], 1, retrier)
        if older := list(_pointers(archive, commit.model, retrier))[KEPT:]:
            archive.vault.delete(older, retrier)


def newest(archive: Archive, model: str, retrier: Retrier) -> Commit | None:
    """Of the variant `""`."""
    for stamp, key in list(_pointers(archive, model, retrier).values())[:KEPT]:
        with suppress(Damaged):  # It hides no other.
            commit = archive.read_record(key, retrier)
            if commit and (commit.stamp, keys.of_commit(commit.name)) == (stamp, key):
                return commit
    return next((c for c in reversed(archive.versions(model, retrier)) if not c.variant), None)


def _pointers(archive: Archive, model: str, retrier: Retrier) -> dict[str, tuple[int, str]]:
    """The latest first."""
    names = [entry.file.name for entry in archive.vault.list(keys.of_pointers(model), retrier)]
    return {name: to for name in sorted(names, reverse=True) if (to := keys.target_of(name))}
