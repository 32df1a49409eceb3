"""Why two ends could not agree on TLS, in words that read on from the other end's name."""

import ssl
from typing import NamedTuple

from weightwire.telemetry import printable


class Verdict(NamedTuple):
    cause: str
    way_out: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.way_out}"


PLAIN_THERE = Verdict(
    "it does not use TLS, which the `tls_*` settings require here",
    "give it `tls_cert` and `tls_key` too",
)
PLAIN_HERE = Verdict(
    "it requires TLS, which is not set up here",
    "set `tls_ca` (WEIGHTWIRE_TLS_CA) to the authority of its certificate",
)
NO_CERTIFICATE_HERE = Verdict(
    "it requires a client certificate, and this process has none",
    "set `tls_cert` and `tls_key` (WEIGHTWIRE_TLS_CERT, WEIGHTWIRE_TLS_KEY)",
)
EXPIRED_HERE = Verdict(
    "it refused this process's certificate, which has expired",
    "renew `tls_cert`, or correct the clock",
)
EARLY_HERE = Verdict(
    "it refused this process's certificate, which is not yet valid",
    "correct the clock, or use another `tls_cert`",
)
UNKNOWN_HERE = Verdict(
    "it refused this process's certificate",
    "use a `tls_cert` that allows client authentication, from an authority in its `tls_client_ca`",
)

# OpenSSL's X509_V_ERR_*.
NOT_YET_VALID, EXPIRED, _WRONG_PURPOSE, _WRONG_HOST, _WRONG_IP = 9, 10, 26, 62, 64
_ALERTS = {
    "ALERT_CERTIFICATE_REQUIRED": NO_CERTIFICATE_HERE,
    "ALERT_CERTIFICATE_EXPIRED": EXPIRED_HERE,
    "ALERT_BAD_CERTIFICATE": Verdict(
        "it refused this process's certificate, as not yet valid or as malformed",
        EARLY_HERE.way_out,
    ),
    "ALERT_UNKNOWN_CA": UNKNOWN_HERE,
    "ALERT_CERTIFICATE_UNKNOWN": UNKNOWN_HERE,
    "ALERT_UNSUPPORTED_CERTIFICATE": UNKNOWN_HERE,
    "ALERT_DECRYPT_ERROR": UNKNOWN_HERE,  # Another authority of the same name signed it.
}
_NO_COMMON_GROUND = ("ALERT_HANDSHAKE_FAILURE", "ALERT_PROTOCOL_VERSION", "UNSUPPORTED_PROTOCOL")


def is_tls(first_bytes: bytes | memoryview) -> bool:
    return first_bytes[0] in (21, 22)  # A record with an alert, or with part of a handshake.


def verdict_on(error: ssl.SSLError, name: str | None) -> Verdict | None:
    """Nothing if trust was not at fault, so that another attempt may succeed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return _on_theirs(error, name)
    reason = error.reason or ""
    if reason.endswith(_NO_COMMON_GROUND):
        return Verdict(
            f"it refused the TLS handshake ({reason_of(error)})",
            "it must speak TLS 1.2 or later, and may need a client certificate in `tls_cert`",
        )
    return next((verdict for end, verdict in _ALERTS.items() if reason.endswith(end)), None)


def reason_of(error: ssl.SSLError) -> str:
    return (error.reason or "no reason given").lower().replace("_", " ")


def _on_theirs(error: ssl.SSLCertVerificationError, name: str | None) -> Verdict:
    if (code := error.verify_code) == EXPIRED:
        return Verdict("its certificate has expired", "renew it, or correct the clock here")
    if code == NOT_YET_VALID:
        return Verdict("its certificate is not yet valid", "correct the clock, or use another")
    if code in (_WRONG_HOST, _WRONG_IP):
        return Verdict(
            f"its certificate is not for the name {name!r}",
            "set `tls_name` (WEIGHTWIRE_TLS_NAME) to a name that it has",
        )
    if code == _WRONG_PURPOSE:
        return Verdict(
            "its certificate is not meant for this use",
            "issue one for both server and client authentication",
        )
    return Verdict(
        f"its certificate is not from a trusted authority ({printable(error.verify_message)})",
        "set `tls_ca` (WEIGHTWIRE_TLS_CA) to the one that issued it",
    )
