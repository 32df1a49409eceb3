"""The results, each ratio beside its target and the baselines."""

from functools import partial

from benchmarks.rows import LEAST, MOST, judged, say_table
from benchmarks.swarm import cases
from benchmarks.swarm.cases import IPERF, SYSTEMS, WEIGHTWIRE
from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

_FULL = 0.9


def _time_ratio(over, under, results, system):
    times = results.median(over, system), results.median(under, system)
    return times[0] / times[1] if all(times) else None


def _uplink_copies(results, system):
    def copies(record):
        uplink = record["hosts"]["uplink"]
        return (uplink["sent"] + uplink["received"]) / record["nbytes"]

    return results.median(cases.RACKS, system, copies)


def _mbit(record):
    return 8 * record["nbytes"] / record["seconds"] / 1e6


def _share_of_iperf(results, system):
    ours = results.median(cases.DELAYED, system, _mbit)
    theirs = [results.median(cases.DELAYED, name, _mbit) for name in IPERF]
    return ours / max(theirs) if ours and all(theirs) else None


def _against(over, under):
    return partial(_time_ratio, over, under)


_FIRST, _LAST = cases.SWEEP[0], cases.SWEEP[-1]
# The figure, the trial that it is about, how to work it out, and weightwire's target.
_TARGETS = [
    ("1 to 8, time against 1 to 1", cases.EIGHT, _against(cases.EIGHT, cases.ONE), MOST, 1.2),
    ("1 to 32, time against 1 to 1", _LAST, _against(_LAST, _FIRST), MOST, 1.5),
    (
        "4 sources, rate against 1",
        cases.FOUR_SOURCES,
        _against(cases.ONE_SOURCE, cases.FOUR_SOURCES),
        LEAST,
        3.5,
    ),
    (
        "First relay killed, time against undisturbed",
        cases.KILLED,
        _against(cases.KILLED, cases.UNDISTURBED),
        MOST,
        1.15,
    ),
    ("Two racks, copies over the uplink", cases.RACKS, _uplink_copies, MOST, 1.1),
    ("20 ms of delay, rate against iperf3's best", cases.DELAYED, _share_of_iperf, LEAST, 0.8),
]


def _cell(results, trial, system, value):
    if system not in trial.systems:
        return "n/a"
    if value is None:
        return "FAILED" if "failed" in results.entry(trial, system) else "not run"
    return f"{value:.2f}"


def say_results(results):
    trials = [t for t in cases.trials_of(cases.CASES) if t.name in results.data["trials"]]
    ran = {name for trial in trials for name in results.data["trials"][trial.name]}
    systems = [name for name in SYSTEMS if name in ran or name == WEIGHTWIRE]
    # The targets are for one size: with a smaller model, each hop of a chain counts for more.
    has_targets = results.data["size"] == cases.FULL_BYTES
    rows = []
    for label, trial, figure, *target in _TARGETS:
        if trial in trials:
            ours, *theirs = (_cell(results, trial, name, figure(results, name)) for name in systems)
            if (value := figure(results, WEIGHTWIRE)) is not None:
                ours = judged(value, *target if has_targets else ())
                if trial is cases.KILLED and not _killed_a_relay(results):
                    ours += ", but no relay died"
            rows.append((label, [ours, *theirs], target))
    for label, value, *target in _simulated(results):
        ours = judged(value, *target if has_targets else ())
        rows.append((f"**Simulated,** {label}", [ours, *[""] * len(systems[1:])], target))
    say_table(
        ["Case", *systems, *["Target"] * has_targets],
        [
            [label, *cells, *["{} {:g}".format(*target)] * has_targets]
            for label, cells, target in rows
        ],
    )
    seconds = [
        [trial.name, *(_cell(results, trial, n, results.median(trial, n)) for n in systems)]
        for trial in trials
        if WEIGHTWIRE in trial.systems
    ]
    if seconds:
        say_table([f"Seconds for {format_bytes(results.data['size'])}", *systems], seconds)
    for line in (*_remarks(results, trials), *_limits_of_the_delayed_link(results)):
        say(f"- {line}")


def _simulated(results):
    for readers, mbit, burst in cases.SIMULATED["thousand"]:
        times = results.simulated(links := cases.links_named(mbit, burst))
        if readers > 1 and readers in times:
            label = f"1 to {readers:,} at {links}, time against 1 to 1"
            yield label, times[readers] / times[1], MOST, 2
    for trial in (cases.EIGHT, _LAST):
        predicted = results.simulated(cases.links_named(trial.mbit)).get(trial.readers)
        if predicted and (measured := results.median(trial, WEIGHTWIRE)):
            label = f"{trial.name}, error as a share of the measured time"
            yield label, abs(predicted / measured - 1), MOST, 0.15


def _busiest_link(trial, record):
    """The largest share of its rate that any link carried in one direction."""
    _, sources, readers = trial.hosts()
    rates = {host.name: host.mbit for host in (*sources, *readers)} | {"uplink": trial.mbit}
    return max(
        8 * max(counts["sent"], counts["received"]) / record["seconds"] / (rates[name] * 1e6)
        for name, counts in record["hosts"].items()
        if name in rates
    )


def _remarks(results, trials):
    for trial in trials:
        for system in trial.systems:
            entry, about = results.entry(trial, system), f"{trial.name}, {system}"
            if "not_run" in entry:
                yield f"{about}: not run, as {entry['not_run']}."
            elif "failed" in entry:
                yield f"{about}: FAILED: {entry['failed']}"
            elif entry and system in SYSTEMS:
                cores = results.median(trial, system, lambda record: record["cpu_share"])
                link = results.median(trial, system, partial(_busiest_link, trial))
                if cores >= _FULL > link:
                    yield f"{about}: may be CPU-bound, with cores at {cores:.0%}, links {link:.0%}."
    if not _killed_a_relay(results):
        yield "The killed reader had passed on less than a tenth of the model."


def _killed_a_relay(results):
    return all(
        record["hosts"][record["killed"]["host"]]["sent"] >= record["nbytes"] / 10
        for record in results.rounds(cases.KILLED, WEIGHTWIRE)
    )


def _limits_of_the_delayed_link(results):
    trial = cases.DELAYED
    measured = [name for name in IPERF if results.rounds(trial, name)]
    if not measured:
        return
    rates = (f"{results.median(trial, name, _mbit):.0f} with {IPERF[name]}" for name in measured)
    yield f"iperf3 on the delayed link, in Mbit/s by streams: {', '.join(rates)}."
    records = [record for name in measured for record in results.rounds(trial, name)]
    offered, delivered = (
        sum(record["hosts"]["uplink"][name] for record in records)
        for name in ("packets_offered", "packets_delivered")
    )
    lost = max(offered - delivered, 0)  # One may have been on its way when counting began.
    resent = sum(record["retransmits"] for record in records)
    yield (
        f"Shaped to {trial.mbit} Mbit/s. Of {offered:,} packets, {lost:,} were lost in "
        f"wirefilter or still in it at the end, and TCP resent {resent:,}."
    )
    (probe,) = cases.DELAY_LINE.systems
    if alone := results.median(cases.DELAY_LINE, probe, _mbit):
        yield f"With no shaping, wirefilter carries {alone:.0f} Mbit/s ({probe})."
    tcp = records[0]["tcp"]
    window = min(int(tcp[name].split()[-1]) for name in ("tcp_rmem", "tcp_wmem"))
    yield (
        f"{', '.join(f'{name} {value}' for name, value in tcp.items())}: "
        f"one stream's buffers allow at most {8 * window / (2 * trial.delay_ms) / 1e3:.0f} Mbit/s."
    )
