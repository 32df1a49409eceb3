"""What a failed TLS handshake with a store's server means."""

import re


def tls_problem(text: str) -> str | None:
    """Both clients wrap the `ssl` error several times, and keep only its text."""
    if found := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", text):
        return f"has a certificate that is not accepted ({found[1]})"
    if "CERTIFICATE_REQUIRED" in text:
        return "requires a client certificate"
    if found := re.search(r"alert (unknown ca|[a-z ]*certificate[a-z ]*?|decrypt error) \(", text):
        return f"refused this coordinator's certificate ({found[1]})"
    return None
