"""A port's hardware counters over RDMA netlink, as `rdma statistic show link` asks for them."""

import os
import socket
import struct
from collections.abc import Callable, Iterator

from weightwire.fabric.load.deadline import seconds_until

# From linux/netlink.h.
_NETLINK_RDMA = 20
_MESSAGE = struct.Struct("=IHHII")  # Length, type, flags, sequence number, port id.
_ATTRIBUTE = struct.Struct("=HH")  # Length, type.
_ERROR, _DONE = 2, 3
_REQUEST, _DUMP_INTERRUPTED, _DUMP = 0x1, 0x10, 0x300
_TYPE_WITHOUT_FLAGS = 0x3FFF

# From rdma/rdma_netlink.h.
_NLDEV = 5 << 10
_GET_DEVICES, _GET_STATISTICS = _NLDEV + 1, _NLDEV + 17
_DEVICE_INDEX, _DEVICE_NAME, _PORT_INDEX = 1, 2, 3
_COUNTERS, _COUNTER, _COUNTER_NAME, _COUNTER_VALUE = 80, 81, 82, 83

_MAX_ERRNO = 4095
_LARGEST_DATAGRAM = 65536
_MALFORMED = "RDMA netlink sent a malformed message"


def open_rdma_netlink() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA)


class RdmaNetlink:
    """One conversation with the kernel. The socket opens with the first question."""

    def __init__(self, open_socket: Callable[[], socket.socket], deadline: float) -> None:
        self._open_socket = open_socket
        self._deadline = deadline
        self._socket: socket.socket | None = None
        self._sequence = 0
        self._indexes: dict[str, int] = {}

    def port_counters(self, device: str, port: int) -> dict[str, int]:
        """Those that are enabled, by name. Raises `OSError` or `ValueError`."""
        question = _u32(_DEVICE_INDEX, self._index_of(device)) + _u32(_PORT_INDEX, port)
        try:
            (answer,) = self._ask(_GET_STATISTICS, question, dump=False)
            table = _attributes(dict(_attributes(answer))[_COUNTERS])
            entries = [dict(_attributes(entry)) for kind, entry in table if kind == _COUNTER]
            return {
                _text(entry[_COUNTER_NAME]): _number("=Q", entry[_COUNTER_VALUE])
                for entry in entries
            }
        except KeyError:
            raise ValueError(_MALFORMED) from None

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def _index_of(self, device: str) -> int:
        if not self._indexes:
            devices = [dict(_attributes(one)) for one in self._ask(_GET_DEVICES, b"", dump=True)]
            self._indexes = {
                _text(fields[_DEVICE_NAME]): _number("=I", fields[_DEVICE_INDEX])
                for fields in devices
                if _DEVICE_NAME in fields and _DEVICE_INDEX in fields
            }
        if device not in self._indexes:
            raise ValueError("RDMA netlink does not list it in this network namespace")
        return self._indexes[device]

    def _ask(self, command: int, question: bytes, *, dump: bool) -> list[bytes]:
        if self._socket is None:
            self._socket = self._open_socket()
        self._sequence += 1
        size, flags = _MESSAGE.size + len(question), _REQUEST | (_DUMP if dump else 0)
        self._socket.settimeout(seconds_until(self._deadline))
        self._socket.send(_MESSAGE.pack(size, command, flags, self._sequence, 0) + question)
        answers: list[bytes] = []
        while True:
            self._socket.settimeout(seconds_until(self._deadline))
            datagram, _, delivery, _ = self._socket.recvmsg(_LARGEST_DATAGRAM)
            if not datagram or delivery & socket.MSG_TRUNC:
                raise ValueError(_MALFORMED)
            for (kind, flags, sequence, _), body in _records(_MESSAGE, datagram):
                if sequence != self._sequence:  # The rest of an answer that was given up on.
                    continue
                if flags & _DUMP_INTERRUPTED:
                    raise ValueError("the RDMA devices changed while they were listed")
                # An error of 0 is an acknowledgement, and a dump that fails says so as it ends.
                if kind in (_ERROR, _DONE) and (code := abs(_number("=i", body[:4]))):
                    if code > _MAX_ERRNO:
                        raise ValueError(_MALFORMED)
                    raise OSError(code, f"RDMA netlink refused: {os.strerror(code)}")
                if kind == command:
                    answers.append(body)
                if kind == (_DONE if dump else command):
                    return answers


def _records(header: struct.Struct, data: bytes) -> Iterator[tuple[list[int], bytes]]:
    """Messages and attributes alike start with their length, and are padded to four bytes."""
    start = 0
    while start < len(data):
        if start + header.size > len(data):
            raise ValueError(_MALFORMED)
        length, *fields = header.unpack_from(data, start)
        if not header.size <= length <= len(data) - start:
            raise ValueError(_MALFORMED)
        yield fields, data[start + header.size : start + length]
        start += length + -length % 4


def _attributes(data: bytes) -> list[tuple[int, bytes]]:
    return [(kind & _TYPE_WITHOUT_FLAGS, value) for (kind,), value in _records(_ATTRIBUTE, data)]


def _u32(kind: int, value: int) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + 4, kind) + struct.pack("=I", value)


def _number(layout: str, value: bytes) -> int:
    if len(value) != struct.calcsize(layout):
        raise ValueError(_MALFORMED)
    return int(struct.unpack(layout, value)[0])


def _text(value: bytes) -> str:
    return os.fsdecode(value.partition(b"\0")[0])
