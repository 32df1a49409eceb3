"""`nixl`: one-sided reads of host or device memory, over RDMA or whatever else its backend finds.

Agents' metadata travels on the authenticated TCP channel, and NIXL's own listener stays off.
"""

import logging
import threading
import weakref
from contextlib import ExitStack

import numpy as np

from weightwire.memory import driver
from weightwire.memory.base import Memory
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.peer_memory import peer_memory
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Data, NixlAgent, Reply
from weightwire.settings import Settings
from weightwire.transport import nixl_read
from weightwire.transport.base import Transport, remote_runs
from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.nixl_agent import Agent
from weightwire.transport.nixl_library import installed_package
from weightwire.transport.nixl_wiring import PortsFor, Wiring
from weightwire.transport.sweeper import Sweeper
from weightwire.transport.tcp import dial_tcp

log = logging.getLogger(__name__)

MAX_READS_IN_FLIGHT = 16  # From all sources together. Each source has at most its lanes.
_MAX_LANES = 4
_MAX_RESTING = 2  # Snapshots take turns between two buffers.
_EMULATED = "the NICs cannot reach GPU memory (no peer memory): `weightwire doctor` shows the fix"


class NixlTransport(Transport):
    name = "nixl"
    one_sided = True
    reaches_devices = True

    def __init__(self, settings: Settings, ports_for: PortsFor) -> None:
        self._settings, self._ports_for = settings, ports_for
        self._lock = threading.Lock()
        self._wirings: dict[tuple[int, ...], Wiring] = {}  # By the devices that memory is on.
        # Some serve and some read, because stopping a stuck read destroys one.
        self._agents: dict[tuple[Wiring, bool], Agent] = {}
        self._lent: set[Agent] = set()
        self._resting: list[tuple[Agent, bytes, NixlAgent]] = []
        self._sweeper: Sweeper | None = None
        self._closed = False
        self.in_flight = threading.Semaphore(MAX_READS_IN_FLIGHT)
        self._told: weakref.WeakKeyDictionary[Channel, NixlAgent] = weakref.WeakKeyDictionary()

    def why_unusable(self) -> str | None:
        if self._settings.requires_tls:
            return "NIXL is not encrypted, and TLS is required: use `auto`, `tcp` or `local`"
        if installed_package() is None:
            return "NIXL is not installed: add the `nixl-cu12` or `nixl-cu13` extra"
        return None

    def ports_in_use(self) -> set[str]:
        return {port for agent in self._all() for port in agent.wiring.ports}

    def prepare(self, memory: Memory | None, *, to_relay: bool = False) -> None:
        for serves in (True, False) if to_relay else (True,):
            with self._agent_for(memory, serves=serves).covering(memory, None):
                pass

    def reader_for(self, memory: Memory) -> str:
        return self._agent_for(memory, serves=False).name

    def expect_reader(self, reader: str, memory: Memory) -> None:
        self._agent_for(memory, serves=True).expect(reader)

    def lanes(self) -> int:
        # A lane polls while it waits, so one more than the cores would only take turns with them.
        return min(max(usable_cores(), 2), _MAX_LANES)

    def dial(self, holder: Holder, patience: float) -> Channel:
        return dial_tcp(holder.address, patience, self._settings)

    def send(self, channel: Channel, data: Data, window: Window) -> None:
        agent = self._agent_for(window.memory, serves=True)
        with agent.covering(window.memory, window.buffer) as description:
            if self._told.get(channel) is not description:
                self._told[channel] = description
                data.nixl_agent.CopyFrom(description)
        data.runs, data.devices = window.runs.tobytes(), window.devices.tobytes()
        channel.send(Reply(data=data))

    def receive(self, channel: Channel, data: Data, landing: Landing) -> str | None:
        if data.HasField("nixl_agent"):
            self._told[channel] = data.nixl_agent
        runs = remote_runs(data, landing.window)
        if channel not in self._told or len(data.devices) != 8 * len(runs):
            raise LinkError("it did not say how to reach its memory", lasting=True)
        devices = np.frombuffer(data.devices, dtype=np.int64)
        agent = self._agent_for(landing.window.memory, serves=False)
        with self.in_flight:
            if not nixl_read.read(agent, self._told[channel], runs, devices, landing, channel):
                return _EMULATED if agent.wiring.is_emulated else None
        why = f"{agent.wiring.backend} fell back to TCP: `weightwire doctor` shows why"
        if self._settings.transport == "auto":  # Our own TCP is quicker, and kinder to the holder.
            raise LinkError(why, lasting=True)
        return why

    def foreign_reader(self, memory: Memory | None) -> Agent:
        """For agents that are not ours, which have no other transport to fall back on."""
        return self._agent_for(memory, serves=False, insist=True)

    def lend(self, memory: Memory) -> tuple[Agent, NixlAgent]:
        """An agent that serves this memory alone, to readers whom only its end can stop."""
        with self._lock:
            wiring = self._wiring_for(memory, insist=True)
            rested = next((r for r in self._resting if r[1] == memory.placement.key), None)
            if rested is not None:
                self._resting.remove(rested)
            agent = rested[0] if rested else self._make(wiring, serves=True)
            self._lent.add(agent)
        with ExitStack() as on_failure:
            on_failure.callback(self.take_back, agent)
            while True:
                with agent.covering(memory, None) as description:
                    if rested is None or description is rested[2]:
                        on_failure.pop_all()
                        return agent, description
                rested = None
                agent.reset()  # Its readers may remember other registrations under its name.

    def take_back(self, agent: Agent, again: tuple[Memory, NixlAgent] | None = None) -> None:
        """With `again`, nobody reads from it now, and it is kept for that memory's next turn."""
        with self._lock:
            over = [agent]
            if again is not None:
                self._resting.append((agent, again[0].placement.key, again[1]))
                over = [each for each, *_ in self._resting[:-_MAX_RESTING]]
                del self._resting[:-_MAX_RESTING]
            self._lent.difference_update(over)
        for each in over:
            each.close()

    def revoke(self) -> None:
        # Without RDMA our own thread carries out a late read, and freed memory would crash it.
        self.start_afresh(serving=True)

    def start_afresh(self, *, serving: bool) -> None:
        for (_, serves), agent in list(self._agents.items()):
            if serves == serving:
                agent.reset()
        with self._lock:
            resting, self._resting = (self._resting, []) if serving else ([], self._resting)
        for agent, *_ in resting:
            self.take_back(agent)

    def expect_frees(self) -> None:
        if self._sweeper is not None:
            self._sweeper.poke()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._sweeper is not None:
            self._sweeper.stop()
        for agent in self._all():
            agent.close()

    def _all(self) -> list[Agent]:
        return [*self._agents.values(), *self._lent.copy()]

    def _agent_for(self, memory: Memory | None, *, serves: bool, insist: bool = False) -> Agent:
        with self._lock:
            wiring = self._wiring_for(memory, insist=insist)
            if (agent := self._agents.get((wiring, serves))) is None:
                agent = self._agents[wiring, serves] = self._make(wiring, serves=serves)
            return agent

    def _wiring_for(self, memory: Memory | None, *, insist: bool) -> Wiring:
        devices = memory.placement.devices if memory and memory.is_reachable else ()
        if self._closed:
            raise LinkError("the client is closed", lasting=True)
        if (wiring := self._wirings.get(devices)) is None:
            wiring = self._wirings[devices] = self._wire(devices)
        if wiring.is_emulated and self._settings.transport == "auto" and not insist:
            raise LinkError(_EMULATED, lasting=True)
        return wiring

    def _make(self, wiring: Wiring, *, serves: bool) -> Agent:
        self._sweeper = self._sweeper or Sweeper(self._sweep)
        workers = 1 if serves else self.lanes()
        return Agent(wiring, serves=serves, workers=workers, on_free=self._sweeper.poke)

    def _wire(self, devices: tuple[int, ...]) -> Wiring:
        settings, known = self._settings, driver.bus_ids() if devices else []
        gpus = [device for device in devices if device < len(known)]
        ports = self._ports_for([known[gpu] for gpu in gpus])
        is_open = settings.token or settings.insecure
        wiring = Wiring.over(ports, settings.nixl_backend, loopback_only=not is_open)
        if gpus and ports and not peer_memory(all(map(driver.supports_dma_buf, gpus))):
            wiring = wiring._replace(is_emulated=True)
        log.debug("NIXL uses %s for the devices %s.", wiring, devices)
        return wiring

    def _sweep(self) -> None:
        for agent in self._all():
            try:
                with driver.beside_graph_captures():  # torch frees its cache just before one.
                    agent.sweep(self._settings.stall_timeout)
            except LinkError as error:
                log.warning("Tidying up, %s.", error)
