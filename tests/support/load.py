"""What a load sampler reads: a sysfs tree, the kernel's RDMA netlink and an engine's metrics."""

import errno
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from weightwire.fabric.load import LoadSampler

# 100 Gb/s for the five seconds between heartbeats.
FULL_BYTES = 62_500_000_000
FULL_WORDS = FULL_BYTES // 4

NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_MULTI, NLM_F_DUMP_INTR, NLM_F_DUMP = 1, 2, 16, 768
NLA_F_NESTED = 32768
NLDEV_CMD_GET, NLDEV_CMD_STAT_GET = 0x1401, 0x1411
PAD, DEV_INDEX, DEV_NAME, PORT_INDEX, FW_VERSION = 0, 1, 2, 3, 5
HWCOUNTERS, HWCOUNTER_ENTRY, ENTRY_NAME, ENTRY_VALUE = 80, 81, 82, 83


class Host:
    def __init__(self, root, ip="127.0.0.1", metrics_url="", timeout=20, **options):
        self.root, self.now, self.kernel = root, 0.0, Kernel()
        self.sampler = LoadSampler(
            ip,
            metrics_url,
            timeout=timeout,
            sysfs=root,
            open_netlink=self.kernel.open,
            clock=lambda: self.now,
            **options,
        )

    def port(self, name, sent=None, received=0, rate="100 Gb/sec (4X EDR)", state="4: ACTIVE"):
        device, number = name.split(":")
        folder = self.root / "class/infiniband" / device / "ports" / number
        (folder / "counters").mkdir(parents=True, exist_ok=True)
        (folder / "rate").write_text(f"{rate}\n")
        (folder / "state").write_text(f"{state}\n")
        for counter, words in (("port_xmit_data", sent), ("port_rcv_data", received)):
            (folder / "counters" / counter).unlink(missing_ok=True)
            if sent is not None:
                (folder / "counters" / counter).write_text(f"{words}\n")

    def beat(self, after=5):
        self.now += after
        return self.sampler.sample()


def attribute(kind, value):
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def message(kind, sequence, body, flags=0):
    return struct.pack("=IHHII", 16 + len(body), kind, flags, sequence, 4242) + body


def status(kind, sequence, code):
    request = bytes(16) if kind == NLMSG_ERROR else b""
    return message(kind, sequence, struct.pack("=i", -code) + request)


def handle(index, name):
    return attribute(DEV_INDEX, struct.pack("=I", index)) + attribute(
        DEV_NAME, f"{name}\0".encode()
    )


def statistics(counters, nested=NLA_F_NESTED):
    entries = [
        attribute(ENTRY_NAME, f"{name}\0".encode())
        + attribute(PAD, b"")
        + attribute(ENTRY_VALUE, struct.pack("=Q", value))
        for name, value in counters.items()
    ]
    table = b"".join(attribute(HWCOUNTER_ENTRY | nested, entry) for entry in entries)
    return attribute(HWCOUNTERS | nested, table)


class Kernel:
    """Answers over a socket pair, and only requests that are laid out as nldev expects."""

    def __init__(self):
        self.ports = {}

    def open(self):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        threading.Thread(target=self._serve, args=(ours,), daemon=True).start()
        return theirs

    def _serve(self, ours):
        with ours, suppress(OSError):
            while request := ours.recv(4096):
                for datagram in self._answer(request):
                    ours.send(datagram)

    def _answer(self, request):
        length, kind, flags, sequence, _ = struct.unpack_from("=IHHII", request)
        indexes = {name.split(":")[0]: 7 + 3 * i for i, name in enumerate(self.ports)}
        if (length, kind, flags) == (16, NLDEV_CMD_GET, NLM_F_REQUEST | NLM_F_DUMP):
            firmware = attribute(FW_VERSION, b"28.39.1002\0")
            return [
                *(
                    message(kind, sequence, handle(index, name) + firmware, NLM_F_MULTI)
                    for name, index in indexes.items()
                ),
                status(NLMSG_DONE, sequence, 0),
            ]
        for name, counters in self.ports.items():
            device, number = name.split(":")
            port = attribute(PORT_INDEX, struct.pack("=I", int(number)))
            expected = attribute(DEV_INDEX, struct.pack("=I", indexes[device])) + port
            if (length, kind, flags, request[16:]) == (32, NLDEV_CMD_STAT_GET, 1, expected):
                body = handle(indexes[device], device) + port + statistics(counters)
                return [message(kind, sequence, body)]
        return [status(NLMSG_ERROR, sequence, errno.EINVAL)]


def reply(page, status="200 OK", headers=""):
    body = page.encode() if isinstance(page, str) else page
    return [f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode() + body]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        try:
            for part in self.server.reply:
                self.wfile.write(part)
        except OSError:
            self.server.hung_up.set()


@contextmanager
def metrics_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.hung_up = [], threading.Event()
        server.reply = reply("vllm:kv_cache_usage_perc 0.25\n")
        server.url = f"http://127.0.0.1:{server.server_port}/metrics"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
