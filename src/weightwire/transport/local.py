"""`local`: the reader copies straight out of another process on this host.

The channel is an abstract Unix socket. The pid to read comes from the kernel, never from the peer,
so a peer cannot point a reader at a third process.
"""

import errno
import secrets
import socket
import struct
from contextlib import ExitStack

from weightwire.memory import syscalls
from weightwire.memory.landing import Landing
from weightwire.memory.lanes import usable_cores
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Data, Reply
from weightwire.transport.base import Transport, Unreadable, remote_runs
from weightwire.transport.channel import Channel, LinkError

_PREFIX = "weightwire-"
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid.
_MAX_LANES = 8


class LocalTransport(Transport):
    name = "local"
    one_sided = True

    def why_unusable(self) -> str | None:
        return None if syscalls.CAN_READ_PROCESSES else "it needs Linux"

    def lanes(self) -> int:
        # One more than the cores, which then stay busy while a lane waits for a reply or the GIL.
        return min(usable_cores() + 1, _MAX_LANES)

    def dial(self, holder: Holder, patience: float) -> Channel:
        if not holder.local_socket.startswith(_PREFIX):
            raise LinkError("it has no local socket", lasting=True)
        try:
            with ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                sock.settimeout(patience)
                sock.connect("\0" + holder.local_socket)
                on_failure.pop_all()
        except OSError as error:
            raise LinkError(f"it cannot be dialled: {error.strerror}") from None
        return Channel(sock, patience)

    def send(self, channel: Channel, data: Data, window: Window) -> None:
        data.runs = window.runs.tobytes()
        channel.send(Reply(data=data))

    def receive(self, channel: Channel, data: Data, landing: Landing) -> None:
        peer = channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if not (pid := _CREDENTIALS.unpack(peer)[0]):
            raise LinkError("it is in another pid namespace: share one", lasting=True)
        ours, theirs = landing.window.runs, remote_runs(data, landing.window)
        try:
            moved = sum(syscalls.read_process(pid, ours[part], theirs[part]) for part in landing)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.ENOSYS):
                raise LinkError(
                    "the kernel does not let this process read it: that takes the same user and "
                    "kernel.yama.ptrace_scope=0, or CAP_SYS_PTRACE",
                    lasting=True,
                ) from None
            raise Unreadable(f"its memory cannot be read: {error.strerror}") from None
        if moved != syscalls.total(ours):
            raise Unreadable("part of its memory cannot be read")


def listen_locally() -> tuple[str, socket.socket]:
    name = _PREFIX + secrets.token_hex(12)
    sock = socket.socket(socket.AF_UNIX)
    sock.bind("\0" + name)
    sock.listen(1024)
    return name, sock
