"""What a failed TLS handshake with a store's server means."""

import re
import socket
import ssl

from weightwire.addresses import Address

_LISTENING_SECONDS = 1.0


def parting_words(server: Address, files: dict[str, str]) -> str:
    """In TLS 1.3 a client is refused after its handshake. One that writes at once may miss why."""
    try:
        context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
        if "ssl_certfile" in files:
            context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), "")
        with (
            socket.create_connection(server, _LISTENING_SECONDS) as bare,
            context.wrap_socket(bare, server_hostname=server.host) as secured,
        ):
            secured.recv(1)
    except OSError as error:
        return str(error)
    return ""


def tls_problem(text: str) -> str | None:
    """Both clients wrap the `ssl` error several times, and keep only its text."""
    if found := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", text):
        return f"has a certificate that is not accepted ({found[1]})"
    if "CERTIFICATE_REQUIRED" in text:
        return "requires a client certificate"
    if found := re.search(r"alert (unknown ca|[a-z ]*certificate[a-z ]*?|decrypt error) \(", text):
        return f"refused this coordinator's certificate ({found[1]})"
    return None
