"""Time against readers, as an SVG whose bytes depend only on the results."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.swarm.cases import GLOO, MODELEXPRESS, SWEEP, SYSTEMS, WEIGHTWIRE, links_named

_SIMULATED = "simulated"
_STYLES = {
    WEIGHTWIRE: {"color": "#0072b2", "marker": "o"},
    GLOO: {"color": "#009e73", "marker": "s"},
    MODELEXPRESS: {"color": "#d55e00", "marker": "^"},
    _SIMULATED: {"color": "#555555", "marker": "x", "linestyle": "--"},
}


def _series(results):
    for system in SYSTEMS:
        times = {trial.readers: results.median(trial, system) for trial in SWEEP}
        missing = ", ".join(str(readers) for readers, seconds in times.items() if seconds is None)
        label = f"{system} (not run: {missing})" if missing else system
        yield system, label, {readers: seconds for readers, seconds in times.items() if seconds}
    if simulated := results.simulated(links_named(SWEEP[0].mbit)):
        yield _SIMULATED, f"{WEIGHTWIRE}, {_SIMULATED}", simulated


def draw(results, path):
    with matplotlib.rc_context({"svg.hashsalt": "swarm", "svg.fonttype": "none"}):
        figure = Figure(figsize=(6.4, 3.8), layout="constrained")
        axes = figure.subplots()
        ticks = {trial.readers for trial in SWEEP}
        for name, label, points in _series(results):
            axes.plot(list(points), list(points.values()), label=label, **_STYLES[name])
            ticks |= set(points)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted(ticks), map(str, sorted(ticks)))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
        axes.set_xlabel("Readers")
        axes.set_ylabel("Seconds until the last has the model")
        size = results.data["size"] / 2**20
        axes.set_title(f"{size:.4g} MiB from one source, on links of {SWEEP[0].mbit} Mbit/s")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#dddddd")
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
