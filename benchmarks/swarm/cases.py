"""What is measured. A trial is one arrangement of hosts, and a case compares trials."""

from dataclasses import dataclass
from itertools import product

from benchmarks.swarm.lab import BURST_BYTES, FAR, NEAR, Host

WEIGHTWIRE, GLOO, MODELEXPRESS = SYSTEMS = ("weightwire", "gloo", "ModelExpress")
IPERF = {f"iperf3 -P {streams}": streams for streams in (1, 4, 8, 16)}

FULL_BYTES = 256 << 20

_FAST, _SLOW = 500, 150


@dataclass(frozen=True)
class Trial:
    name: str
    mbit: int | None = _FAST
    sources: int = 1
    readers: int = 1
    reader_mbit: int | None = None
    racks: bool = False
    delay_ms: int = 0
    head_start: float = 0.0
    killed_halfway_through: "Trial | None" = None
    systems: tuple[str, ...] = SYSTEMS

    def hosts(self):
        """The coordinator, the sources and the readers."""
        sources = [
            Host(f"source{n}", f"10.77.0.{200 + n}", self.mbit) for n in range(1, self.sources + 1)
        ]
        # Racks alternate, so that relays in the order of joining do not follow them by luck.
        # It is also the order in which gloo's tree crosses the uplink only once.
        readers = [
            Host(
                f"reader{n}",
                f"10.77.0.{n}",
                self.reader_mbit or self.mbit,
                FAR if (self.racks or self.delay_ms) and n % 2 else NEAR,
            )
            for n in range(1, self.readers + 1)
        ]
        return Host("coordinator", "10.77.0.254", self.mbit), sources, readers

    def link_seconds(self, nbytes):
        """What one copy takes on a source's link."""
        return 8 * nbytes / ((self.mbit or _FAST) * 1e6)


def _fan_out(readers, mbit):
    return Trial(f"1 to {readers} at {mbit} Mbit/s", mbit, readers=readers)


ONE, EIGHT = _fan_out(1, _FAST), _fan_out(8, _FAST)
SWEEP = [_fan_out(readers, _SLOW) for readers in (1, 2, 4, 8, 16, 32)]
ONE_SOURCE = Trial("1 to 1 with a fast reader", reader_mbit=4 * _FAST)
# A broadcast has one root, and the ModelExpress client reads a model from one source.
FOUR_SOURCES = Trial(
    "4 to 1 with a fast reader", sources=4, reader_mbit=4 * _FAST, systems=(WEIGHTWIRE,)
)
# A broadcast fails when a rank dies, and ModelExpress has no relay to kill.
UNDISTURBED = Trial("1 to 8, one ahead", readers=8, head_start=0.05, systems=(WEIGHTWIRE,))
KILLED = Trial(
    "1 to 8, one ahead and killed",
    readers=8,
    head_start=UNDISTURBED.head_start,
    killed_halfway_through=UNDISTURBED,
    systems=(WEIGHTWIRE,),
)
RACKS = Trial("1 to 8 in two racks", readers=8, racks=True)
DELAYED = Trial("1 to 1 with 20 ms each way", delay_ms=20, systems=(*SYSTEMS, *IPERF))
DELAY_LINE = Trial("the delay alone, unshaped", None, delay_ms=20, systems=("iperf3 -P 4",))

CASES = {
    "eight": [ONE, EIGHT],
    "thirty-two": [SWEEP[0], SWEEP[-1]],
    "stripe": [ONE_SOURCE, FOUR_SOURCES],
    "kill": [UNDISTURBED, KILLED],
    "racks": [RACKS],
    "delay": [DELAYED, DELAY_LINE],
    "sweep": SWEEP,
    "simulated": [],
    "thousand": [],
}
# Each (readers, Mbit/s, burst). A burst shortens every hop, and real links have none, so the
# largest swarm runs both ways.
SIMULATED = {
    "simulated": [(trial.readers, trial.mbit, BURST_BYTES) for trial in (ONE, EIGHT, *SWEEP)],
    "thousand": list(product((1024, 1), (_SLOW, _FAST), (BURST_BYTES, 0))),
}


def links_named(mbit, burst_bytes=BURST_BYTES):
    return f"{mbit} Mbit/s" + ("" if burst_bytes else " with no burst")


def trials_of(cases):
    return list(dict.fromkeys(trial for case in cases for trial in CASES[case]))
