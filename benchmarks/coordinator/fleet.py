"""Thousands of clients in one process. Each has its own connection, and makes a real one's calls.

They move no bytes. A reader reports the progress of a pull that takes a minute.
"""

import asyncio
import hashlib
import itertools
import math
import random
import time
import uuid
from collections import Counter

import grpc

from weightwire.protocol import auth
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import FIRST_FOLLOW_SECONDS, SERVICE
from weightwire.protocol.link import CHANNEL_OPTIONS
from weightwire.protocol.routes import stubs
from weightwire.settings import LEVELS
from weightwire.transfer.discovery.roster import BEAT_GROWTH, FIRST_BEAT_SECONDS

HOSTS_PER_RACK, RACKS_PER_BLOCK = 32, 8
_NBYTES = 16 << 30
_MANIFEST = hashlib.md5(b"manifest").digest()
_PROOF = ((auth.COORDINATOR_HEADER, auth.coordinator_proof("")),)
_CALL_SECONDS, _PULL_SECONDS = 120, 60
_ARRIVING_AT_ONCE = 32


def record_of(model):
    return pb.Record(name=pb.Name(model=model, version="1"), content=f"xxh3:{_MANIFEST.hex()}")


class Client:
    def __init__(self, fleet, host):
        self._fleet, self._id = fleet, uuid.uuid4().hex
        self._channel = grpc.aio.insecure_channel(fleet.address, CHANNEL_OPTIONS)
        self._calls = stubs(self._channel, SERVICE)
        self._tasks, self._revisions = [], itertools.count(1)
        rack, machine = host // HOSTS_PER_RACK, hashlib.md5(b"%d" % host).hexdigest()
        place = {"zone": "a", "block": f"b{rack // RACKS_PER_BLOCK}", "rack": f"r{rack}"}
        self.listing = pb.Holder(
            id=uuid.uuid4().hex,
            name=f"node{host}-4242",
            machine=machine,
            network=f"{machine}:4026531840",
            place=place | {"host": f"node{host}"},
        )
        self._way_in = pb.Holder(
            address=f"10.0.{host // 250}.{host % 250 + 1}:9000",
            local_socket=f"weightwire-{self._id}",
            transports=["nixl", "local", "tcp"],
            nbytes=_NBYTES,
            manifest=_MANIFEST,
        )

    async def call(self, method, request):
        self._fleet.calls[method] += 1
        return await self._calls[method](request, timeout=_CALL_SECONDS, metadata=_PROOF)

    async def hold(self, model):
        """As a replica does at the end of its pull."""
        self.listing.MergeFrom(self._way_in)
        self.listing.whole = True
        request = pb.AnnounceRequest(record=record_of(model), holder=self.listing)
        reply = await self.call("Announce", request)
        if reply.outcome != pb.AnnounceReply.ACCEPTED:
            raise SystemExit("A holder was refused")
        stamp = reply.record.stamp
        follower = self._follower(model, held=[pb.Held(stamp=stamp)], finished=[stamp])
        await self.call("Follow", pb.FollowRequest(followers=[follower]))
        claim = pb.Claim(name=reply.record.name, holder_id=self.listing.id, stamp=stamp)
        self._start(self._keep_holding(claim, follower, reply.heartbeat_seconds))

    async def read(self, model):
        """Returns once it has its seat."""
        me, name = self.listing, record_of(model).name
        follower = self._follower(model, wanted=[name])
        self._start(self._keep_wanting(follower))
        me.reading.selector, me.reading.levels[:] = "balanced", LEVELS
        request = pb.FindRequest(name=name, network=me.network, few=True, follower=follower)
        found = await self.call("Find", request)
        me.reading.content = found.version.record.content
        me.MergeFrom(self._way_in)
        reply = await self._join(name)
        if not set() < set(me.reading.sources) <= {member.id for member in reply.members}:
            raise SystemExit("A reader was not told where its sources are")
        self._start(self._keep_reading(name, reply))

    def fall_silent(self):
        for task in self._tasks:
            task.cancel()

    async def leave(self, model):
        claim = pb.Claim(name=record_of(model).name, holder_id=self.listing.id)
        await self.call("Leave", claim)
        await self.call("Follow", pb.FollowRequest(followers=[self._follower(model)]))
        await self.close()

    async def close(self):
        await self._channel.close()

    def _start(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._fleet.note_end)

    def _follower(self, model, **state):
        revision, name = next(self._revisions), self.listing.name
        return pb.Follower(client_id=self._id, name=name, model=model, revision=revision, **state)

    async def _keep_holding(self, claim, follower, interval):
        pause = random.uniform(0, interval)  # Real replicas do not all start in one second.
        while True:
            await asyncio.sleep(pause)
            load = random.random()  # The worst case: nearly every beat has news.
            request = pb.HeartbeatRequest(claims=[claim], load=load, followers=[follower])
            reply = await self.call("Heartbeat", request)
            self._fleet.forgotten.update(reply.forgotten)
            # At a new pace too they must be spread evenly, or a short measurement could miss them.
            is_steady = math.isclose(interval, reply.heartbeat_seconds, rel_tol=0.25)
            interval = reply.heartbeat_seconds
            pause = random.uniform(0.8 if is_steady else 0, 1) * interval

    async def _keep_wanting(self, follower):
        request = pb.FollowRequest(followers=[follower])
        await asyncio.sleep(FIRST_FOLLOW_SECONDS)
        while True:
            await asyncio.sleep((await self.call("Follow", request)).heartbeat_seconds)

    async def _keep_reading(self, name, reply):
        pause, began = FIRST_BEAT_SECONDS, time.monotonic()
        while True:
            await asyncio.sleep(max(pause, reply.rest_seconds))
            pause = min(pause * BEAT_GROWTH, reply.heartbeat_seconds)
            share = min((time.monotonic() - began) / _PULL_SECONDS, 1)
            self.listing.reading.verified_bytes = int(share * _NBYTES)
            reply = await self._join(name)

    async def _join(self, name):
        reply = await self.call("Join", pb.JoinRequest(name=name, reader=self.listing))
        self.listing.reading.CopyFrom(reply.reading)
        return reply


class Fleet:
    def __init__(self, address):
        self.address, self.calls, self.forgotten = address, Counter(), set()
        self.holders, self._failures = [], []
        self._observer = Client(self, 0)

    def note_end(self, task):
        if not task.cancelled():
            self._failures.append(task.exception())

    async def require_health(self, model):
        if self._failures:
            raise SystemExit(f"{len(self._failures)} clients failed: {self._failures[0]}")
        lapsed = {holder.listing.id for holder in self.holders}
        if lapsed:
            lapsed -= {holder.id for holder in (await self.listed(model)).holders}
        if lapsed := lapsed | self.forgotten:
            raise SystemExit(f"{len(lapsed):,} live holders were dropped")

    async def close(self):
        clients = (self._observer, *self.holders)
        for client in clients:
            client.fall_silent()
        await asyncio.gather(*(client.close() for client in clients))

    async def grow(self, model, count):
        hosts = iter(range(len(self.holders), count))

        async def arrive():
            for host in hosts:
                self.holders.append(holder := Client(self, host))
                await holder.hold(model)

        await asyncio.gather(*(arrive() for _ in range(_ARRIVING_AT_ONCE)))

    async def listed(self, model):
        (version,) = (await self._observer.call("List", pb.ListRequest(model=model))).versions
        return version

    async def time_a_death(self):
        """The longest that it can take: this holder dies just as it has been heard from."""
        await (doomed := Client(self, 0)).hold(model := uuid.uuid4().hex)
        doomed.fall_silent()
        began, request = time.monotonic(), pb.FindRequest(name=record_of(model).name)
        while (reply := await self._observer.call("Find", request)).version.holders:
            request.seen_tag, request.wait_seconds = reply.tag, 20
            if time.monotonic() > began + _CALL_SECONDS:
                raise SystemExit("A dead holder was never dropped")
        return time.monotonic() - began
