"""TLS for the coordinator's port, from the `tls_*` settings."""

import ssl
from collections.abc import Sequence
from pathlib import Path

import grpc

from weightwire.addresses import Address
from weightwire.protocol import certificates
from weightwire.settings import Settings

Options = Sequence[tuple[str, int | str]]


def server_context(settings: Settings, mutual: bool = True) -> ssl.SSLContext | None:
    """For the files as they are now, and cheap enough for each connection. Raises `InvalidInput`.

    Without `mutual` it asks for no client's certificate, which a kubelet's probes do not bring.
    """
    return certificates.current(settings).serving(mutual) if settings.requires_tls else None


def open_channel(settings: Settings, address: Address, options: Options) -> grpc.Channel:
    if not settings.requires_tls:
        return grpc.insecure_channel(f"dns:///{address}", options)
    key, chain = _read(settings.tls_key or settings.tls_cert), _read(settings.tls_cert)
    if settings.tls_name:
        options = (*options, ("grpc.ssl_target_name_override", settings.tls_name))
    credentials = grpc.ssl_channel_credentials(_read(settings.tls_ca), key, chain)
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def add_port(settings: Settings, server: grpc.Server, address: Address) -> int:
    """Raises `RuntimeError` if it cannot listen there."""
    if not settings.requires_tls:
        return server.add_insecure_port(str(address))
    pair = _read(settings.tls_key or settings.tls_cert) or b"", _read(settings.tls_cert) or b""
    clients = _read(settings.tls_client_ca)
    credentials = grpc.ssl_server_credentials([pair], clients, clients is not None)
    return server.add_secure_port(str(address), credentials)


def _read(path: str) -> bytes | None:
    return Path(path).read_bytes() if path else None
