"""Whether TLS is why gRPC cannot connect. It does not say, so this shakes hands itself."""

import socket
import ssl
import time
from contextlib import suppress

from weightwire.addresses import Address
from weightwire.errors import InvalidInput
from weightwire.protocol import certificates, tls_verdicts
from weightwire.protocol.tls_verdicts import Verdict
from weightwire.settings import Settings

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class _NotTls(Exception):
    pass


class _HungUp(OSError):
    """After it had answered in TLS, and with no alert."""


def diagnose(settings: Settings, address: Address, seconds: float) -> Verdict | None:
    """Nothing unless it is sure. It sends no token, and makes no call."""
    deadline = time.monotonic() + seconds
    if not settings.requires_tls:
        return tls_verdicts.PLAIN_HERE if _speaks_tls(address, deadline) else None
    files, name = certificates.current(settings), certificates.name_for(settings, address.host)
    try:
        _meet(address, files.to_dial(), name, deadline)
    except _NotTls:
        return tls_verdicts.PLAIN_THERE
    except ssl.SSLError as error:
        return tls_verdicts.verdict_on(error, name)
    except _HungUp:
        # gRPC refuses a client with no alert. Under TLS 1.3 that looks like a server that has just
        # stopped, or a proxy with nobody behind it. Under 1.2 the handshake itself fails.
        with suppress(OSError, InvalidInput, _NotTls):
            (older := files.to_dial()).maximum_version = ssl.TLSVersion.TLSv1_2
            try:
                _meet(address, older, name, deadline, and_talk=False)
            except _HungUp:
                return files.fault() or tls_verdicts.UNKNOWN_HERE
    except (OSError, InvalidInput):
        pass
    return None


def _speaks_tls(address: Address, deadline: float) -> bool:
    try:
        trusts_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        _meet(address, trusts_nobody, address.host.partition("%")[0], deadline)
    except (OSError, _NotTls) as error:
        return isinstance(error, ssl.SSLError)
    return True


def _meet(
    address: Address, context: ssl.SSLContext, name: str, deadline: float, *, and_talk: bool = True
) -> None:
    def left() -> float:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds

    context.set_alpn_protocols(["h2"])
    tls = context.wrap_bio(incoming := ssl.MemoryBIO(), outgoing := ssl.MemoryBIO(), False, name)
    has_answered, preface = False, _PREFACE
    with socket.create_connection(address, left()) as sock:
        while True:
            with suppress(ssl.SSLWantReadError):
                tls.do_handshake()
                if and_talk:
                    preface = preface and preface[tls.write(preface) :]
                    tls.read(1)
                return
            sock.settimeout(left())
            heard = b""
            with suppress(ConnectionError):
                sock.sendall(outgoing.read())
            with suppress(ConnectionError):
                heard = sock.recv(1 << 16)
            if not heard:
                raise _HungUp if has_answered else ConnectionResetError
            if not (has_answered := has_answered or tls_verdicts.is_tls(heard)):
                raise _NotTls
            incoming.write(heard)
