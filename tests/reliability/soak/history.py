"""What happened, on the clock that all the processes share, and the rules that judge it.

A pull *had live sources*, and so had to succeed, if it had the usual timeout and:

- From its start to its end, storage had all that it wanted, or else some holders did: one with the
  whole version or the reader's layout, or every rank. They were not killed, spoiled or asked to
  release it, and it was not retired. Between each and the reader at most two bits were flipped,
  and none in a greeting, which then reads as another protocol's or another token's.
- The directory had heard of them: they did not pull the version while they or it were cut off or
  recovering, and were not silent for half a lease.
- For no more than half its timeout was the reader, one of those holders or the directory paused,
  cut off or recovering, or the machine too busy to run the soak itself.

That is decided without a look at how the pull ended, so successes count by the same rule.
"""

import math
import re
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from tests.reliability.soak.weights import FILES

WRONG_BYTE, LATE, FAILED, CRASH = "a wrong byte", "a late call", "a failed pull", "a crash"
DIRECTORY, MACHINE = "directory", "machine"
TIMEOUT, LEASE = 6.0, 3.0
SLACK = 4.0  # Farewells and single attempts may each take a second more, and the machine is busy.

_EXCUSABLE = ("", "NotFound", "Unavailable", "TransferFailed")
_RECENT = 400
_MOST_FLIPS = 3


class Violation(Exception):
    def __init__(self, check, story):
        super().__init__(f"{check}: {story}")
        self.check = check


@dataclass
class Outcome:
    began: float = 0
    ended: float = 0
    error: str = ""
    text: str = ""  # The error's, or the report's sources and fallbacks.
    dirty: bool = False
    wrong: list = field(default_factory=list)
    transports: list = field(default_factory=list)
    by_delta: bool = False
    usage: dict = field(default_factory=dict)


@dataclass
class Fault:
    kind: str
    victims: tuple  # One, or for a flipped bit the reader and the holder.
    stops: bool = False  # Its victim's own code cannot run.
    delays: bool = False  # It holds up whoever needs its victim, until `settles` after its end.
    settles: float = 0
    is_to_a_holding: bool = False
    is_to_a_greeting: bool = False
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf
    met_a_pull: bool = False

    def end(self):
        self.ended = time.monotonic()


@dataclass
class Held:
    member: object
    key: object  # By which the member knows it.
    version: tuple  # The model and the step.
    since: float = field(default_factory=time.monotonic)
    until: float = math.inf
    spoiled_by: Fault | None = None

    @property
    def is_live(self):
        return self.until == math.inf

    def end(self):
        self.until = min(self.until, time.monotonic())


class History:
    def __init__(self):
        self.began = time.monotonic()
        self.counts, self.faults = Counter(), []
        self.held = defaultdict(list)  # By model and step.
        self.retired = set()
        self.longest_overrun = 0.0
        self._recent = deque(maxlen=_RECENT)

    def begin(self, fault):
        self._recent.append(fault)
        if MACHINE not in fault.victims:
            self.faults.append(fault)
        return fault

    def covers(self, reader, model, step, began, ended):
        """The sets of holders that could each have supplied the reader all that time."""
        if (model, step) in self.retired:
            return []
        flips = Counter()
        for fault in self._recent if began < ended else ():
            if len(fault.victims) == 2 and began <= fault.began <= ended:
                flips[fault.victims] += _MOST_FLIPS if fault.is_to_a_greeting else 1
        holders = [
            held.member
            for held in self.held.get((model, step), ())
            if held.since <= began and ended <= held.until
            if began == ended or not self._may_be_unlisted(held, began, ended)
            if held.member is not reader and flips[reader.slot, held.member.slot] < _MOST_FLIPS
            if reader.role.transport != "local" or held.member.role.transport != "tcp"
        ]
        ranks = [each for each in holders if each.role.model]
        found = [[]] if model == FILES else []
        found += [ranks] if ranks and len(ranks) == ranks[0].role.ranks else []
        return found + [[each] for each in holders if each.role.supplies(reader.role)]

    def judge_pull(self, reader, model, step, timeout, outcome):
        what = f"{reader.name} ({reader.role.layout}) pulling {model} {step}"
        span = outcome.began, outcome.ended
        if outcome.wrong:
            raise self.violation(WRONG_BYTE, f"{what}: {'; '.join(outcome.wrong)}", outcome)
        live = [
            [each.name for each in cover]
            for cover in self.covers(reader, model, step, *span)
            if timeout == TIMEOUT
            if self._delayed({reader.slot, DIRECTORY, *(x.slot for x in cover)}, *span)
            <= timeout / 2
        ]
        if outcome.error and live:
            raise self.violation(FAILED, f"{what}, which {live[0] or 'storage'} had", outcome)
        was_garbled = any(fault.is_to_a_greeting for fault in self._during(*span))
        if outcome.error not in _EXCUSABLE and not was_garbled:
            raise self.violation(FAILED, f"{what} was refused", outcome)
        self._note_meetings(reader, model, step, outcome)
        self.counts.update({"pulls": 1, "had live sources": bool(live)})
        if outcome.error:
            self.counts["failed"] += 1
        else:
            verb = "fetches" if model == FILES else "staged" if reader.role.staged else ""
            verb = verb or ("streams" if reader.role.layout == "stream" else "plain")
            self.counts.update(["succeeded", verb, *outcome.transports])
            self.counts["by delta"] += outcome.by_delta and model != FILES

    def judge_wait(self, member, verb, timeout, outcome):
        """A pull may wait twice: for those who read its destination, and then for its sources.

        Its timeout starts again with each step forward, so its clock also stops while the directory
        is out of its reach.
        """
        span = outcome.began, outcome.ended
        if verb == "pull":
            excused, timeout = self._delayed({member.slot, DIRECTORY}, *span), 2 * timeout
        else:
            excused = self._delayed({member.slot}, *span, only_stops=True)
        overrun = outcome.ended - outcome.began - excused - timeout
        self.longest_overrun = max(self.longest_overrun, overrun)
        if overrun > SLACK:
            story = f"{member.name} was in {verb} for {overrun:.1f} s more than {timeout:g} s"
            raise self.violation(LATE, story, outcome)

    def judge_answer(self, member, verb, outcome):
        """Outside a pull, only the loss of the directory or of a holder excuses an error."""
        if outcome.error not in _EXCUSABLE:
            raise self.violation(FAILED, f"{member.name}'s {verb} was refused", outcome)

    def require_every_kind_of_pull(self):
        kinds = ("plain", "staged", "streams", "fetches", "by delta", "tcp", "local")
        if missing := [kind for kind in kinds if not self.counts[kind]]:
            raise Violation(FAILED, f"none succeeded of these kinds: {', '.join(missing)}")

    def violation(self, check, story, outcome):
        def moment(at):
            return f"{at - self.began:.2f} s"

        lines = [story, f"From {moment(outcome.began)} to {moment(outcome.ended)}."]
        lines += [f"{outcome.error} {outcome.text}".strip()]
        lines += [
            f"- {moment(f.began)} to {moment(f.ended)}: {f.kind}, {' and '.join(f.victims)}"
            for f in self._during(outcome.began - 1, outcome.ended)
            if MACHINE not in f.victims
        ]
        return Violation(check, "\n".join(filter(None, lines)))

    def _may_be_unlisted(self, held, began, ended):
        for fault in self._during(began, ended):
            is_own = fault.victims == (held.member.slot,)
            if fault.delays and (is_own or DIRECTORY in fault.victims):
                was_pulled = bool(held.member.role.layout)  # `publish` waits until it is listed.
                if was_pulled and fault.began <= held.since <= fault.ended + fault.settles:
                    return True
                if is_own and min(fault.ended, ended) - fault.began > LEASE / 2:
                    return True
        return False

    def _during(self, began, ended):
        return [f for f in self._recent if f.began <= ended and began <= f.ended + f.settles]

    def _delayed(self, slots, began, ended, *, only_stops=False):
        total, at = 0.0, began
        for fault in self._during(began, ended):
            applies = fault.stops if only_stops else fault.delays
            if (applies and not slots.isdisjoint(fault.victims)) or MACHINE in fault.victims:
                until = min(fault.ended + (0 if only_stops else fault.settles), ended)
                total += max(until - max(at, fault.began), 0)
                at = max(at, until)
        return total

    def _note_meetings(self, reader, model, step, outcome):
        """A fault met a pull if it struck its reader, the directory, or a source that it names."""
        named = set(re.findall(r"(\w+-\d+)\.\d+", outcome.text))
        for fault in self._recent:
            if outcome.began <= fault.began <= outcome.ended and not fault.is_to_a_holding:
                involved = {reader.slot} if len(fault.victims) == 2 else {DIRECTORY, *named}
                fault.met_a_pull |= fault.victims[0] in {reader.slot, *involved}
        for held in self.held.get((model, step), ()):
            if held.spoiled_by and held.member.slot in named:
                held.spoiled_by.met_a_pull |= held.spoiled_by.began <= outcome.ended
