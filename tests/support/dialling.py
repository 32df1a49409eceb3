"""What a reader may meet at an address, all on loopback, and ways to make it dial there."""

import itertools
import select
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from weightwire.addresses import Address, parse_address
from weightwire.coordinator.keys import holder_key
from weightwire.protocol import greeting
from weightwire.protocol.peer_pb2 import Progress, Reply, Request
from weightwire.telemetry import progress_listener
from weightwire.transport.channel import Channel, LinkError

FOREVER = 1000  # Seconds. A test that waits for even a quarter of this trips the watchdog.


class Front:
    """A port that counts its connections, and treats each with the next of its `manners`.

    A manner is called with the front and the socket. With none, connections are refused.
    """

    def __init__(self, *manners, host="127.0.0.1"):
        self.connections, self.closed = 0, threading.Event()
        self._listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener.bind((host, 0))
        self.port = self._listener.getsockname()[1]
        self.address = str(Address(host, self.port))
        if manners:
            self.open(*manners)

    def open(self, *manners):
        self._manners = itertools.cycle(manners)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def switch_to(self, *manners):
        self._manners = itertools.cycle(manners)

    def close(self):
        self.closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                accepted = self._listener.accept()[0], next(self._manners)
                self.connections += 1
                threading.Thread(target=self._treat, args=accepted, daemon=True).start()

    def _treat(self, sock, manner):
        with sock, suppress(OSError, LinkError):
            manner(self, sock)


@contextmanager
def fronts():
    with ExitStack() as stack:

        def make(*manners, **options):
            stack.callback((front := Front(*manners, **options)).close)
            return front

        yield make


def hang_up(front, sock):
    pass


def stall(front, sock):
    front.closed.wait()


def trickle(front, sock):
    """A reply that never ends, and comes fast enough never to count as silence."""
    _greet(sock)
    sock.sendall(struct.pack("<I", 16 << 20))
    while not front.closed.wait(0.15):
        sock.sendall(bytes(16 << 10))


def procrastinate(front, sock):
    """Says "not yet" for ever, and each time that it is getting on."""
    _greet(sock)
    channel = Channel(sock, FOREVER)
    while not front.closed.wait(0.02):
        channel.receive(Request, greeting.MAX_OPEN_BYTES)
        channel.send(Reply(not_yet=Progress(receiving=True)))


def forward_to(address, after=lambda: None, change=lambda data: data):
    """`change` is given what passes, either way."""

    def forward(front, sock):
        after()
        with socket.create_connection(parse_address(address)) as other:
            back = threading.Thread(target=_copy, args=(other, sock, change), daemon=True)
            back.start()
            _copy(sock, other, change)
            back.join()

    return forward


def _copy(source, sink, change):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(change(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _greet(sock):
    nonce = bytes(greeting.NONCE_BYTES)
    sock.sendall(greeting.GREETING.pack(greeting.MAGIC, greeting.PROTOCOL_VERSION, nonce))


def loiter(stack, address, count, first_words=b"", source="127.0.0.1"):
    """Connections that say this much, and then nothing."""
    socks = []
    for _ in range(count):
        sock = socket.create_connection(parse_address(address), 20, (source, 0))
        socks.append(stack.enter_context(sock))
        with suppress(ConnectionError):
            sock.sendall(first_words)
    return socks


def still_open(socks):
    poll = select.poll()
    for sock in socks:
        poll.register(sock, select.POLLRDHUP)
    return len(socks) - len(poll.poll(0))


def address_of(client):
    return client._node.listen()[0].address


def relist(coordinator, holding, **fields):
    """Change a holder's listing in the store itself, which checks nothing."""
    offer = holding._offer
    key = holder_key(offer.record.name, offer.id)
    holder = type(offer.listing).FromString(coordinator._store.get(key).value)
    for field in fields:
        holder.ClearField(field)
    holder.MergeFrom(type(holder)(**fields))
    coordinator._store.swap(key, None, holder.SerializeToString(), FOREVER)


@contextmanager
def in_background(client, verb, *arguments, **options):
    """Yields the future of a verb. A test that fails does not wait for it."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(verb, *arguments, **options)
        try:
            yield future
        finally:
            if not future.done():
                client.close()


@contextmanager
def held_in_mid_pull(client, *arguments, **options):
    """A pull that stands still after its first piece. Yields a function that lets it finish."""
    midway, go = threading.Event(), threading.Event()

    def hold(done, total):
        if done < total:
            midway.set()
            go.wait()

    def pull():
        progress_listener.set(hold)
        return client.pull(*arguments, **options)

    def finish():
        go.set()
        return future.result()

    with in_background(client, pull) as future:
        try:
            assert midway.wait(20), "the pull did not have a middle"
            yield finish
        finally:
            go.set()
