"""What the files of the `tls_*` settings hold now. They are checked together, and read again."""

import logging
import os
import ssl
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, NoReturn

import certifi

from weightwire import addresses
from weightwire.errors import InvalidInput
from weightwire.protocol import tls_verdicts
from weightwire.protocol.tls_verdicts import Verdict
from weightwire.rotating import Latest, read_small_file
from weightwire.settings import Settings

log = logging.getLogger(__name__)

_EXPIRED, _EARLY = "has expired", "is not yet valid"


class Paths(NamedTuple):
    tls_ca: str
    tls_cert: str
    tls_key: str
    tls_client_ca: str

    @classmethod
    def of(cls, settings: Settings) -> "Paths":
        return cls(*(getattr(settings, name) for name in cls._fields))


class Certificates:
    """One reading of the files, as PEM. Raises `InvalidInput`."""

    def __init__(self, paths: Paths) -> None:
        self._paths, self.files = paths, _read(paths)
        authorities, self.chain, key, self.client_authorities = self.files
        self.authorities = authorities or read_small_file(certifi.where())
        self.key = key or self.chain
        if key and not self.chain:
            self._refuse("tls_key", "it needs its certificate, in the `tls_cert` setting")
        for name, data in zip(Paths._fields, self.files, strict=True):
            if data and name != "tls_key":
                self._trust(_context(ssl.PROTOCOL_TLS_CLIENT), name, data)
        self._serving = {mutual: self._to_serve(mutual) for mutual in (True, False) if self.chain}
        self.dialling = self.to_dial()
        if _read(paths) != self.files:  # OpenSSL opens them itself, and so may have seen others.
            raise InvalidInput("The files of the `tls_*` settings changed while they were read")
        if self.chain and (fault := self._fault_in_dates()):
            log.warning("The certificate in %r %s. Others will refuse it.", paths.tls_cert, fault)

    def serving(self, mutual: bool = True) -> ssl.SSLContext:
        if not self.chain:
            raise InvalidInput(
                "TLS is required, and this process has no certificate to serve with: set "
                "`tls_cert` and `tls_key` (WEIGHTWIRE_TLS_CERT, WEIGHTWIRE_TLS_KEY)"
            )
        return self._serving[mutual]

    def to_dial(self) -> ssl.SSLContext:
        """A new context. Raises `InvalidInput` if the files are being renewed."""
        context = _context(ssl.PROTOCOL_TLS_CLIENT)
        self._trust(context, "tls_ca", self.authorities)
        if self.chain:
            self._identify(context)
        return context

    def fault(self) -> Verdict | None:
        """Why anybody who asks for this process's certificate would refuse it."""
        if not self.chain:
            return tls_verdicts.NO_CERTIFICATE_HERE
        dates = {_EXPIRED: tls_verdicts.EXPIRED_HERE, _EARLY: tls_verdicts.EARLY_HERE}
        return dates.get(self._fault_in_dates())

    def _fault_in_dates(self) -> str:
        """`ssl` reads a certificate only in a handshake, so this has one with itself."""
        context = _context(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._trust(context, "tls_cert", self.chain)
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = (
            context.wrap_bio(back, there),
            self.serving(False).wrap_bio(there, back, True),
        )
        try:
            for end in (client, server, client):
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            faults = {tls_verdicts.EXPIRED: _EXPIRED, tls_verdicts.NOT_YET_VALID: _EARLY}
            return faults.get(error.verify_code, "")
        return ""

    def _to_serve(self, mutual: bool) -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_SERVER)
        # A resumed session would outlive its certificate, and a ticket would look like a message.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET
        self._identify(context)
        if mutual and self.client_authorities:
            context.verify_mode = ssl.CERT_REQUIRED
            self._trust(context, "tls_client_ca", self.client_authorities)
        return context

    def _trust(self, context: ssl.SSLContext, name: str, data: bytes) -> None:
        try:
            context.load_verify_locations(cadata=data.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            self._refuse(name, "expected certificates as PEM")

    def _identify(self, context: ssl.SSLContext) -> None:
        name = "tls_key" if self._paths.tls_key else "tls_cert"

        def never_prompt() -> NoReturn:
            self._refuse(name, "its key is encrypted, and one with no passphrase is needed")

        try:
            context.load_cert_chain(self._paths.tls_cert, self._paths.tls_key or None, never_prompt)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                self._refuse(name, "the key does not match the certificate in `tls_cert`")
            if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
                self._refuse("tls_cert", "its key or signature is too weak")
            hint = "" if self._paths.tls_key else ", here or in the `tls_key` setting"
            self._refuse(name, f"expected a private key as PEM{hint}")
        except OSError as error:
            self._refuse(name, f"expected a file that can be read ({error.strerror})")

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise _invalid(self._paths, name, why) from None


def current(settings: Settings) -> Certificates:
    """At most a second old. If a renewal is broken or half done, the last good files stand."""
    return _watch(Paths.of(settings)).value


def name_for(settings: Settings, host: str) -> str:
    """What the certificate of whoever answers there must have."""
    return (settings.tls_name or host).strip("[]").partition("%")[0].removesuffix(".")


def name_for_holder(settings: Settings, host: str) -> str:
    """A name in `peers` stands for the addresses that it leads to."""
    names = list(dict.fromkeys(peer.host for peer in settings.peers))
    if not settings.tls_name and host not in names:
        host = next((name for name in names if len(names) == 1 or _leads_to(name, host)), host)
    return name_for(settings, host)


def _leads_to(name: str, ip: str) -> bool:
    try:
        return ip in addresses.resolve(name)
    except OSError:
        return False


def check(settings: Settings) -> None:
    """For whoever starts: the files must be good now, whatever they once were."""
    try:
        addresses.parse_host(settings.tls_name or "none")
    except ValueError as error:
        raise InvalidInput(
            f"The setting tls_name={settings.tls_name!r} is invalid: {error}"
        ) from None
    if settings.requires_tls and _read(paths := Paths.of(settings)) != current(settings).files:
        _watch(paths).adopt(Certificates(paths))


class _Renewed(Latest[Certificates]):
    def __init__(self, paths: Paths) -> None:
        self._paths, self._complaint = paths, ""
        super().__init__(self._read_again, Certificates(paths))

    def adopt(self, certificates: Certificates) -> None:
        self._value = certificates

    def _read_again(self) -> Certificates:
        certificates = self._value
        try:
            if _read(self._paths) != certificates.files:
                certificates = Certificates(self._paths)
                log.info("New connections use the renewed TLS files.")
            self._complaint = ""
        except InvalidInput as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.error("%s. The files that were last good stand.", error)
        return certificates


@lru_cache(maxsize=64)
def _watch(paths: Paths) -> _Renewed:
    return _Renewed(paths)


os.register_at_fork(after_in_child=_watch.cache_clear)  # Another thread may have held a lock.


def _context(side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    return context


def _read(paths: Paths) -> tuple[bytes, ...]:
    files = []
    for name, path in zip(Paths._fields, paths, strict=True):
        try:
            files.append(read_small_file(path) if path else b"")
        except ValueError as error:
            raise _invalid(paths, name, str(error)) from None
        if path and not files[-1]:
            raise _invalid(paths, name, "the file is empty")
    return tuple(files)


def _invalid(paths: Paths, name: str, why: str) -> InvalidInput:
    path = getattr(paths, name)
    # PEM in place of a path is an easy mistake, and may be a key.
    shown = "<hidden>" if "-----" in path or len(path) > 255 else repr(path)
    return InvalidInput(f"The setting {name}={shown} is invalid: {why}")
