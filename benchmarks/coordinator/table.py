"""The results, as two Markdown tables."""

from weightwire.cli.output import say

_HOLDERS, _CORES, _DEAD_SECONDS = 5000, 0.5, 30
_READERS, _PLACING_SECONDS = 1000, 3


def _judged(text, is_met):
    return text if is_met else f"**{text}, missed**"


def _say_table(head, rows):
    say("")
    for cells in (head, ["---"] * len(head), *rows):
        say(f"| {' | '.join(cells)} |")
    say("")


def _holders_row(store, each):
    holders, cores, dead = each["holders"], each["cores"], each["dead_seconds"]
    return (
        store,
        f"{holders:,}",
        f"{each['calls_a_second']:.0f}",
        _judged(f"{cores:.2f}", cores <= _CORES or holders > _HOLDERS),
        f"{1000 * cores / holders:.3f}",
        f"{each['store_cores']:.2f}" if store in ("redis", "kubernetes") else "",
        f"{each['api_requests_a_second']:.1f}" if store == "kubernetes" else "",
        _judged(f"{dead:.1f} s", dead <= _DEAD_SECONDS) if dead else "",
    )


def _readers_row(store, each):
    readers, seconds = each["readers"], each["seconds"]
    spread = f" ({min(every):.2f} to {max(every):.2f})" if (every := each.get("rounds")) else ""
    return (
        store,
        f"{readers:,}",
        f"{each['holders']:,}",
        _judged(f"{seconds:.2f} s{spread}", seconds <= _PLACING_SECONDS or readers > _READERS),
        f"{each['cpu']:.2f} s",
        f"{each['api_requests']:.0f}" if store == "kubernetes" else "",
        str(each["depth"]),
        str(each["most_feeds"]),
    )


def say_results(results):
    say(f"Targets: {_HOLDERS:,} holders on {_CORES} cores, the dead gone in {_DEAD_SECONDS} s.")
    head = ["Store", "Holders", "Calls/s", "Cores", "Per 1,000", "Store's cores", "API requests/s"]
    rows = [_holders_row(store, each) for store in results for each in results[store]["holders"]]
    _say_table([*head, "Dead one listed for"], rows)
    say(f"Target: {_READERS:,} readers placed in {_PLACING_SECONDS} s.")
    head = ["Store", "Readers", "Holders", "Placed in", "Coordinator's CPU", "API requests"]
    rows = [_readers_row(store, each) for store in results for each in results[store]["readers"]]
    _say_table([*head, "Depth", "Most feeds from one"], rows)
