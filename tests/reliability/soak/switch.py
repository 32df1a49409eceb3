"""Every TCP connection of the fleet passes through here, to be held up, broken or garbled."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from weightwire.protocol.greeting import MAGIC

_CHUNK_BYTES = 512 << 10
_BULK_BYTES = 4096  # More than this at once is tensors, and less is mostly messages.
_GARBLED_SHARE = 0.2  # So that it is not always the first message of a pull.


class Switch:
    def __init__(self):
        self.slots = {}  # By the port at which each serves its peers.
        self._servers, self._wires, self._garbles = [], {}, {False: [], True: []}
        self._held, self._broken = {}, set()

    async def open(self):
        self.port = await self._listen(self._accept_peer)

    async def route(self, caller, callee, port):
        """A port that leads to this one, for this caller."""
        return await self._listen(partial(self._join, (caller, callee), port, False))

    async def close(self):
        for server in self._servers:
            server.close()
        for slot in list(self._held):
            self.mend(slot)
        while self._wires:
            self._reset(lambda ends: True)
            await asyncio.sleep(0.01)

    def connections_of(self, slot):
        """How many it has with each other slot."""
        pairs = (ends for ends, _ in self._wires.values() if slot in ends)
        return Counter(ends[ends[0] == slot] for ends in pairs)

    def hold(self, slot):
        """Nothing reaches it or leaves it until `mend`, and neither end is told."""
        self._held[slot] = asyncio.Event()

    def break_off(self, slot):
        """Resets its connections, and refuses new ones until `mend`."""
        self._broken.add(slot)
        self._reset(lambda ends: slot in ends)

    def mend(self, slot):
        self._broken.discard(slot)
        if mended := self._held.pop(slot, None):
            mended.set()

    def garble(self, chance, note, *, in_bulk):
        """Flips a bit of some bytes that soon pass between two peers.

        It tells `note` which peers, and whether the bytes are a holder's greeting.
        """
        self._garbles[in_bulk].append((chance, note))

    async def _listen(self, accept):
        server = await asyncio.start_server(accept, "127.0.0.1", 0, limit=_CHUNK_BYTES)
        self._servers.append(server)
        return server.sockets[0].getsockname()[1]

    async def _accept_peer(self, reader, writer):
        with suppress(OSError, ValueError):  # The caller has died.
            caller, port = (await reader.readline()).decode().split()
            await self._join((caller, self.slots[int(port)]), int(port), True, reader, writer)
        writer.close()

    async def _join(self, ends, port, are_peers, near_reader, near):
        writers = [near]
        self._wires[near] = ends, writers
        try:
            await self._wait_while_held(ends)
            if self._broken.isdisjoint(ends):
                reader, far = await asyncio.open_connection("127.0.0.1", port, limit=_CHUNK_BYTES)
                writers.append(far)
                near.write(b"!" * are_peers)
                carry = partial(self._carry, ends, are_peers)
                await asyncio.gather(carry(near_reader, far), carry(reader, near))
        except OSError:
            pass  # Nobody listens there, which the caller learns from the close.
        finally:
            del self._wires[near]
            for writer in writers:
                writer.close()

    async def _carry(self, ends, are_peers, reader, writer):
        with suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                await self._wait_while_held(ends)
                if writer.is_closing():
                    break
                writer.write(self._garbled(ends, data) if are_peers else data)
                await writer.drain()
        await self._wait_while_held(ends)
        writer.close()

    async def _wait_while_held(self, ends):
        while mended := self._held.get(ends[0]) or self._held.get(ends[1]):
            await mended.wait()

    def _garbled(self, ends, data):
        waiting = self._garbles[len(data) > _BULK_BYTES]
        if waiting and waiting[-1][0].random() < _GARBLED_SHARE:
            (chance, note), data = waiting.pop(), bytearray(data)
            note(ends, data.startswith(MAGIC))
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        return data

    def _reset(self, is_chosen):
        for ends, writers in self._wires.values():
            for writer in writers if is_chosen(ends) else ():
                writer.transport.abort()
