"""What tests ask of another process. It imports torch only for the calls that need it."""

import dataclasses
import hashlib
import itertools
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import weightwire as ww
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.telemetry import progress_listener
from weightwire.transfer.reading import dialer
from weightwire.transfer.serving import session
from weightwire.transport import nixl_library, nixl_read


class Peer:
    def connect(self, server, **settings):
        self.client = ww.connect(server, **{"timeout": 20, **settings})

    def serve(self, listen, **settings):
        self.coordinator = ww.serve(listen, **settings)
        return self.coordinator.address

    def publish(self, model, case, device="cpu", version="1", **options):
        from tests.support import devices, layouts

        tensors = layouts.build(case, devices.torch_device(device), **options)
        with devices.passing_tensors_on(device):
            self.holding = self.client.publish(model, version, tensors)

    def publish_rows(self, model, rank, world_size):
        from tests.support import layouts, sharding

        state = {name: sharding.part(t, (0, 2, rank % 2)) for name, t in layouts.plain().items()}
        self.holding = self.client.publish(
            model, "1", state, rank=rank, world_size=world_size, run="a"
        )

    def save_until_killed(self, model, version):
        """It stops in the middle of its first file."""
        from tests.support import steps
        from weightwire.storage.archive.writing import Shards

        def one_batch(shards, blocks, copies=Shards.copies):
            yield next(copies(shards, blocks))
            time.sleep(100)

        Shards.copies = one_batch
        self.client.publish(model, version, steps.weights(rows=3000)).save()

    def load(self, uri, **options):
        self.holding = self.client.load(uri, **options)
        return self._summary()

    def fetch(self, uri, to=None, **options):
        self.holding = self.client.fetch(uri, to, **options)
        report = dataclasses.asdict(self.holding.report)
        return report | {"path": str(self.holding.path), "version": self.holding.version}

    def prepare_rank(self, rank, size, shapes):
        """Blank shards as a tensor-parallel rank has them: names with "cols" split by columns."""
        import torch

        self.into = {}
        for name, shape in shapes.items():
            axis, part, offset = int("cols" in name), list(shape), [0, 0]
            part[axis] //= size
            offset[axis] = rank * part[axis]
            self.into[name] = ww.Shard(torch.zeros(part), offset, shape)

    def load_rank(self, uri):
        from tests.support.files import sha256_of

        report = self.client.load(uri, self.into).report
        digests = sha256_of({name: shard.tensor for name, shard in self.into.items()})
        return {"sha256": digests} | dataclasses.asdict(report)

    def pull(self, model, version, **options):
        self.holding = self.client.pull(model, version, **options)
        return self._summary()

    def start_pull(self, model, version, seconds_per_piece=0, **options):
        """`seconds_per_piece` makes it a slow reader, until `hurry`."""
        self.done, self.hurried = 0, threading.Event()

        def listener(done, total):
            self.done = done
            self.hurried.wait(seconds_per_piece)

        def pull():
            progress_listener.set(listener)
            return self.pull(model, version, **options)

        self.pulling = ThreadPoolExecutor(1).submit(pull)

    def progress(self):
        return self.done

    def followers(self):
        return sum(offer.pulls for offer in list(self.client._node._offers.values()))

    def hurry(self):
        self.hurried.set()

    def finish_pull(self):
        return self.pulling.result()

    def spoil_first_block(self):
        (offer,) = self.client._node._offers.values()
        self._flip(offer.memory.placement.runs[0, 0])

    def resolve(self, uri, **options):
        return dataclasses.asdict(self.client.resolve(uri, **options))

    def release(self, **options):
        self.holding.release(**options)
        del self.holding

    def address(self):
        return self.client._node.listen()[0].address

    def admitting(self):
        return self.holding._offer.admitting

    def readers(self):
        return self.holding._offer.pulls

    def pull_while_pausing(self, model, version, pid):
        """Pause the holder between its reply and our first read. Returns the error."""
        from tests.support import layouts

        nixl = self.client._node.transports["nixl"]
        self.client.pull(model, version, serve=False)  # So that the agents are connected.
        self.into = layouts.blank_like(layouts.plain(count=1))

        def pause_then_receive(*arguments, receive=nixl.receive):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.2)
            receive(*arguments)

        nixl.receive = pause_then_receive
        try:
            self.client.pull(model, version, self.into)
        except ww.TransferFailed as error:
            return str(error)

    def pull_after_pausing_itself(self, model, version):
        """Pause between the holder's reply and our first read."""
        nixl, paused = self.client._node.transports["nixl"], []
        self.client.pull(model, version, serve=False)

        def pause_then_receive(*arguments, receive=nixl.receive):
            if not paused:
                paused.append(os.kill(os.getpid(), signal.SIGSTOP))
            receive(*arguments)

        nixl.receive, nixl.lanes = pause_then_receive, lambda: 1
        self.client.pull(model, version, timeout=2)

    def pull_and_die(self, model, version, in_mid_read):
        """Be killed with reads in flight, or else with its connections open and idle."""
        transfer, count = nixl_read._transfer, itertools.count()
        turn = nullcontext() if in_mid_read else threading.Lock()

        def transfer_or_die(agent, peer, channel, *lists):
            with turn:
                if next(count) == 8:
                    if in_mid_read:
                        read = nixl_library.bindings().NIXL_READ
                        agent.nixl.postXferReq(agent.nixl.createXferReq(read, *lists, peer.name))
                    os.kill(os.getpid(), signal.SIGKILL)
                transfer(agent, peer, channel, *lists)

        nixl_read._transfer = transfer_or_die
        self.client.pull(model, version, serve=False)

    def believe_in_rdma(self):
        """Choose transports as if this were another machine, which has RDMA."""
        dialer.may_use_rdma, dialer.machine_id = lambda _: True, lambda: "another"

    def destination_is_untouched(self):
        from tests.support import layouts

        # A late reply lands only when the agent next works, so give it some work.
        with self.client.publish(other := uuid.uuid4().hex, "1", layouts.plain(count=1)):
            for _ in range(5):
                self.client.pull(other, "1", serve=False)
        return layouts.untouched(self.into)

    def change_a_byte(self):
        self._flip(self.holding._offer.memory.placement.runs[-1, 0])

    def garble_reads(self, how):
        """Spoil each read on its way out, while the holder's own copy stays as it was."""
        peer, flipped = self, []
        verify = session.Session._verify
        for transport in self.client._node.transports.values():

            def send(channel, data, window, send=transport.send):
                if how == "short":
                    window.runs = window.runs.copy()
                    window.runs[-1, 1] -= 1
                elif not flipped:
                    flipped.append(window.runs[-1, 0])
                    peer._flip(flipped[0])
                send(channel, data, window)

            transport.send = send

        def restore_then_verify(self, selection):
            peer._flip(flipped[0])
            verify(self, selection)

        session.Session._verify = restore_then_verify

    def fork(self):
        """What a forked child sees. It then tries every way of releasing the parent's holding."""
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                self.client.versions("any")
            except ww.InvalidInput as error:
                server = self.client._own_node._serving[0]
                sockets = [sock.fileno() for sock in server._listeners]
                os.write(writing, f"{error} {sockets}".encode())
            self.holding.release()
            self.client.close()
            self.client._withdraw_at_exit()
            os._exit(0)
        os.close(writing)
        os.waitpid(pid, 0)
        return os.read(reading, 1000).decode()

    def _flip(self, address):
        ADDRESS_SPACE[int(address) + 5] ^= 0x10

    def _summary(self):
        holding = self.holding
        summary = {"model": holding.model, "version": holding.version}
        if holding._offer is not None:
            regions, manifest = holding._offer.memory.placement.regions, holding._offer.catalog
            summary["sha256"] = {
                name: hashlib.sha256(ADDRESS_SPACE[start:end]).hexdigest()
                for name, start, end in zip(
                    manifest.names, regions.address, regions.end, strict=True
                )
            }
        return summary | dataclasses.asdict(holding.report)
