"""What the trainers and readers do, over and over, whatever befalls them."""

import asyncio
import random
import time
from contextlib import suppress

from tests.reliability.soak.fleet import Killed
from tests.reliability.soak.history import TIMEOUT, Held
from tests.reliability.soak.weights import FILES, FOLDERS, SHAPES

_BRIEF = 0.3
_MOST_VERSIONS = 6  # That a trainer holds. Then it releases one whoever is reading it.
_NEVER = 10**9
_STRAGGLERS = 4  # With no more readers than this behind, a trainer goes on.
_SHARE_OF_LARGEST = 0.4  # Of its versions, each reader takes only some.


class Work:
    def __init__(self, fleet):
        self._fleet, self._history = fleet, fleet.history
        self._steps, self._newest = dict.fromkeys(SHAPES, 0), {}
        self._chances = {
            who: random.Random(f"{fleet.seed} {who}")
            for who in [*SHAPES, *(reader.slot for reader in fleet.readers)]
        }
        self._news = asyncio.Event()

    def loops(self, is_over):
        async def repeat(turn, who):
            while not is_over():
                with suppress(Killed):
                    await turn(who)

        trainers = [repeat(self._train, model) for model in SHAPES]
        return trainers + [repeat(self._read, reader) for reader in self._fleet.readers]

    async def _train(self, model):
        ranks = [member for member in self._fleet.trainers if member.role.model == model]
        if not all(member.is_up for member in ranks):
            return await asyncio.sleep(0.02)
        if sum(self._is_due(each, model) for each in self._fleet.readers) > _STRAGGLERS:
            return await asyncio.sleep(0.05)
        chance, step = self._chances[model], self._steps[model] + 1
        self._steps[model], run = step, " ".join(member.name for member in ranks)

        async def publish(rank, member):
            with suppress(Killed):
                arguments = model, step, rank, len(ranks), run, _is_delta(model, step)
                outcome = await member.call("publish", *arguments, deadline=TIMEOUT)
                self._history.judge_answer(member, "publish", outcome)
                if not outcome.error:
                    self._hold(member, step, model, step)

        await asyncio.gather(*(publish(*each) for each in enumerate(ranks)))
        if all(step in member.held for member in ranks):
            self._newest[model] = step
            self._history.counts["versions"] += 1
            self._spread_news()
            count = chance.choice([None, len(self._fleet.readers)])
            await ranks[0].call("wait_for_readers", step, count, _BRIEF, deadline=_BRIEF)
        for member in ranks:
            await self._release(member, model, chance)

    async def _release(self, member, model, chance):
        """Mostly it waits for the pulls of an old version to end, and sometimes it does not."""
        for step in sorted(member.held)[:-2]:
            is_read = any(reader.pulling == (model, step) for reader in self._fleet.readers)
            if is_read and len(member.held) <= _MOST_VERSIONS and chance.random() > 0.02:
                continue
            if held := member.held.pop(step, None):
                held.end()
                overwrite = not _is_delta(model, step)
                await member.call("release", step, overwrite, _BRIEF, deadline=_BRIEF)
            if held and chance.random() < 0.05:
                self._history.retired.add((model, step))
                await member.call("retire", model, step, deadline=TIMEOUT)

    async def _read(self, reader):
        chance, fleet = self._chances[reader.slot], self._fleet
        if sum(bool(each.pulling) for each in fleet.readers) >= fleet.pulls_at_once:
            return await self._await_news()
        if not (due := [each for each in self._newest.items() if self._is_due(reader, each[0])]):
            return await self._await_news()
        (model, step), roll = chance.choice(due), chance.random()
        if roll < 0.01:
            await reader.call("wait", model, step, _BRIEF, deadline=_BRIEF)
        elif roll < 0.02:  # One that is long gone, or that nobody will ever publish.
            await self._pull(reader, model, chance.choice([max(step - 9, 0), _NEVER]), _BRIEF)
        elif roll < 0.12:
            await self._pull(reader, FILES, chance.randrange(FOLDERS), TIMEOUT)
        else:
            reader.tried[model] = step
            if model != "ranks" or chance.random() < _SHARE_OF_LARGEST:
                await self._pull(reader, model, step, TIMEOUT)

    async def _pull(self, reader, model, step, timeout):
        if previous := reader.held.pop(model, None):
            previous.end()
        reader.pulling = model, step
        try:
            outcome = await reader.call("pull", model, step, timeout, deadline=timeout)
        finally:
            reader.pulling = None
            self._spread_news()
        self._history.judge_pull(reader, model, step, timeout, outcome)
        if not outcome.error and (model == FILES or reader.role.layout != "stream"):
            self._hold(reader, model, model, step)
        await asyncio.sleep(0.002)  # Those who were waiting for a turn come first.

    def _hold(self, member, key, model, step):
        held = member.held[key] = Held(member, key, (model, step))
        others = self._history.held[model, step]
        others[:] = [each for each in others if each.until > held.since - 60] + [held]

    def _is_due(self, reader, model):
        step, now = self._newest.get(model), time.monotonic()
        is_new = reader.is_up and reader.tried.get(model) != step
        return is_new and bool(self._history.covers(reader, model, step, now, now))

    def _spread_news(self):
        self._news.set()
        self._news = asyncio.Event()

    async def _await_news(self):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.3):  # `wait_for` may swallow a cancellation.
                await self._news.wait()


def _is_delta(model, step):
    return model == "delta" or (model == "ranks" and step % 16 < 10)
