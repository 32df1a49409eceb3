"""TLS for the coordinator's port, from the `tls_*` settings."""

import ssl
from collections.abc import Sequence
from typing import Any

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
    """It keeps the files as they are now, so a renewal needs another."""
    if not settings.requires_tls:
        return grpc.insecure_channel(f"dns:///{address}", options)
    files = certificates.current(settings)
    if settings.tls_name:
        name = certificates.name_for(settings, address.host)
        options = (
            *options,
            ("grpc.ssl_target_name_override", f"[{name}]" if ":" in name else name),
        )
    identity = files.key or None, files.chain or None
    credentials = grpc.ssl_channel_credentials(files.authorities, *identity)
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def add_port(settings: Settings, server: grpc.Server, address: Address) -> int:
    """Raises `RuntimeError` if it cannot listen there."""
    if not settings.requires_tls:
        return server.add_insecure_port(str(address))
    certificates.check(settings)
    served = certificates.current(settings)
    served.serving()

    def renewal() -> Any:
        """gRPC asks before each handshake, and takes `None` for no change."""
        nonlocal served
        if (files := certificates.current(settings)) is served:
            return None
        return _configuration(served := files)

    is_mutual = bool(settings.tls_client_ca)
    credentials = grpc.dynamic_ssl_server_credentials(_configuration(served), renewal, is_mutual)
    return server.add_secure_port(str(address), credentials)


def _configuration(files: certificates.Certificates) -> grpc.ServerCertificateConfiguration:
    pairs = [(files.key, files.chain)]
    return grpc.ssl_server_certificate_configuration(pairs, files.client_authorities or None)
