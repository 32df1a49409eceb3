"""How the two commands find each other, and prove the token before anything else is read."""

import secrets
import socket
import time
from typing import NoReturn

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.cli.output import note
from weightwire.cli.pair.link import Link, PairError
from weightwire.errors import InvalidInput
from weightwire.protocol import auth, certificates, tls, tls_verdicts
from weightwire.protocol.greeting import GREETING, NEEDS_TLS, NONCE_BYTES
from weightwire.settings import Settings
from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.tcp import dial_tcp, tcp_channel
from weightwire.transport.tls import Distrusted

VERSION = 1
"""Of the messages, and of the roles' calls and results."""

_MAGIC = b"WWPR"
_PROOF_BYTES = 32
_REFUSAL = bytes(_PROOF_BYTES)
_DIAL_SECONDS = 30.0  # For the commands to be started in either order.
_REDIAL_SECONDS = 0.2
_SAME_TOKEN = "set the same WEIGHTWIRE_TOKEN on both hosts"


def checked_address(flag: str, text: str) -> Address:
    try:
        return addresses.parse_address(text)
    except ValueError as error:
        raise InvalidInput(f"{flag} {text!r} is invalid: {error}") from None


def wait_for_leader(address: Address, command: str, settings: Settings) -> Link:
    """Whoever fails the handshake is turned away, and the wait goes on."""
    certificates.check(settings)
    tls.server_context(settings)  # It may have no certificate to serve with.
    with _listen(address, settings) as listener:
        bound = Address(*listener.getsockname()[:2])
        shown = f"THIS_HOST:{bound.port}" if addresses.is_wildcard(bound.host) else bound
        way_out = f"run `weightwire {command} --peer {shown}` on the other host"
        note(f"Listening on {bound}: {way_out}.")
        deadline = time.monotonic() + settings.timeout
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            try:
                sock, (ip, *_) = listener.accept()
            except (TimeoutError, ConnectionError):
                continue
            try:
                channel = tcp_channel(sock, settings.dial_timeout, settings)
                _admit(channel, settings.token)
                return Link(channel, settings.stall_timeout)
            except (LinkError, OSError, PairError) as error:
                sock.close()
                note(f"Turned {ip} away, as {error}.")
    raise PairError(f"No other host joined {bound} in {settings.timeout:.3g} s", way_out)


def reach_follower(address: Address, command: str, settings: Settings) -> Link:
    way_out = f"run `weightwire {command} --listen HOST:PORT` there, and check the firewall"
    certificates.check(settings)
    try:
        our_ip = addresses.route_to(address)
    except OSError as error:
        cause = f"There is no way to {address} ({addresses.explain(error)})"
        raise PairError(cause, "check the address given to --peer") from None
    if not addresses.is_loopback(our_ip):
        settings.require_protection(f"`{command} --peer`", our_ip)
    channel = _dial(address, settings, way_out)
    try:
        _enter(channel, settings.token)
        return Link(channel, settings.stall_timeout)
    except (LinkError, OSError, PairError) as error:
        channel.close()
        if isinstance(error, Distrusted):
            cause, fix = error.verdict
            raise PairError(f"Cannot work with {address}, as {cause}", fix) from None
        why, fix = (error.cause, error.fix) if isinstance(error, PairError) else (error, way_out)
        raise PairError(f"Cannot work with {address}, as {why}", fix) from None


def _listen(address: Address, settings: Settings) -> socket.socket:
    try:
        ip = addresses.own_ip(address.host)
        if not addresses.is_loopback(ip):
            settings.require_protection("--listen", ip)
        return addresses.listen_on(ip, address.port)
    except OSError as error:
        cause = f"Cannot listen on {address} ({addresses.explain(error)})"
        raise PairError(cause, "choose another address") from None


def _dial(address: Address, settings: Settings, way_out: str) -> Channel:
    seconds = min(_DIAL_SECONDS, settings.timeout)
    deadline, told = time.monotonic() + seconds, False
    while True:
        try:
            return dial_tcp(str(address), min(settings.dial_timeout, seconds), settings)
        except LinkError as error:
            if time.monotonic() >= deadline:
                cause = f"Nobody answered at {address} in {seconds:.3g} s ({error})"
                raise PairError(cause, way_out) from None
        if not told:
            note(f"Waiting for {address}.")
            told = True
        time.sleep(_REDIAL_SECONDS)


def _admit(channel: Channel, token: str) -> None:
    """The leader proves itself first, so that a stranger gets nothing to guess the token from."""
    ours, theirs = _greet(channel)
    proof = channel.receive_bytes(_PROOF_BYTES)
    if not auth.matches(proof, auth.leader_proof(token, ours, theirs)):
        channel.send_bytes(_REFUSAL)
        _differ("its token is missing or wrong")
    channel.send_bytes(auth.follower_proof(token, ours, theirs))


def _enter(channel: Channel, token: str) -> None:
    ours, theirs = _greet(channel)
    channel.send_bytes(auth.leader_proof(token, theirs, ours))
    if (proof := channel.receive_bytes(_PROOF_BYTES)) == _REFUSAL:
        _differ("it refused the token")
    if not auth.matches(proof, auth.follower_proof(token, theirs, ours)):
        _differ("it cannot prove that it has the token")


def _greet(channel: Channel) -> tuple[bytes, bytes]:
    """Our nonce, and theirs."""
    ours = secrets.token_bytes(NONCE_BYTES)
    channel.send_bytes(GREETING.pack(_MAGIC, VERSION, ours))
    if (heard := channel.receive_bytes(GREETING.size)) == NEEDS_TLS or tls_verdicts.is_tls(heard):
        raise Distrusted(tls_verdicts.PLAIN_HERE)
    magic, version, theirs = GREETING.unpack(heard)
    if magic != _MAGIC:
        raise LinkError("it is not `weightwire bench` or `weightwire doctor`")
    if version != VERSION:
        raise PairError(
            f"it speaks version {version} of the link, and this host {VERSION}",
            "install the same version of weightwire on both hosts",
        )
    return ours, theirs


def _differ(cause: str) -> NoReturn:
    raise PairError(cause, _SAME_TOKEN)
