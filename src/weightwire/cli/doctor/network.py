"""The coordinator, the token, and the address that readers would be told to dial."""

from contextlib import closing, suppress
from dataclasses import replace

from weightwire.addresses import Address, is_loopback, route_to
from weightwire.cli.doctor.finding import Finding
from weightwire.errors import InvalidInput, Unauthorized, Unavailable, WeightwireError
from weightwire.protocol import certificates
from weightwire.protocol.coordinator_pb2 import HeartbeatRequest, Name
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.keyring import tokens_of
from weightwire.protocol.link import BRIEFLY
from weightwire.protocol.peer_pb2 import Open
from weightwire.settings import Settings
from weightwire.transfer.node import Node
from weightwire.transfer.reading.handshake import is_about_token, run_errand
from weightwire.transport.channel import LinkError
from weightwire.transport.tls import Distrusted

_NO_MODEL = "weightwire doctor"
_SHORTEST_SAFE_TOKEN = 16
_MAKE_A_TOKEN = "set WEIGHTWIRE_TOKEN on every process, to the output of `openssl rand -hex 32`"


def check_network(settings: Settings) -> list[Finding]:
    """`settings.server` is dialled only if the user named it."""
    try:
        certificates.check(settings)
    except InvalidInput as error:
        return [_failure("tls", error, "correct the `tls_*` settings")]
    if settings.peers:
        reached = [_check_peer(peer, settings) for peer in settings.peers]
    elif settings.server is Settings.server:  # The very default, and not an equal address.
        why = "None is named: give --server, or set WEIGHTWIRE_SERVER"
        reached = [Finding("coordinator", "skip", why)]
    else:
        reached = [_check_coordinator(settings)]
    refused = any(finding.check == "token" for finding in reached)
    accepted = any(finding.status == "ok" for finding in reached)
    token = [] if refused else [_check_token(settings, accepted)]
    return [*reached, *token, _check_address(settings)]


def _check_coordinator(settings: Settings) -> Finding:
    try:
        _ask_coordinator(settings)
    except Unauthorized as error:
        return _failure("token", error, "set WEIGHTWIRE_TOKEN to the coordinator's")
    except (Unavailable, InvalidInput) as error:
        return _failure("coordinator", error, "see the coordinator's log")
    return Finding("coordinator", "ok", f"{settings.server} answers{_how(settings)}")


def _ask_coordinator(settings: Settings) -> None:
    with closing(DirectoryClient(settings)) as directory:
        directory.call("Heartbeat", HeartbeatRequest(), BRIEFLY)  # Every rule allows it.


def _coordinator_admits_anyone(settings: Settings) -> bool:
    try:
        _ask_coordinator(replace(settings, token="", token_file=""))
    except WeightwireError:
        return False
    return True


def _check_peer(peer: Address, settings: Settings) -> Finding:
    try:
        _greet(str(peer), settings)
    except Distrusted as error:
        return Finding("tls", "fail", f"At {peer}, {error.verdict.cause}", error.verdict.way_out)
    except LinkError as error:
        if is_about_token(error):
            fix = "set WEIGHTWIRE_TOKEN to the one that it runs with"
            return Finding("token", "fail", f"At {peer}, {error}", fix)
        # Only a warning, because the first replica of a fleet has no peer yet.
        fix = "start it, or correct the `peers` setting (WEIGHTWIRE_PEERS)"
        return Finding("peers", "warn", f"{peer} does not answer, as {error}", fix)
    return Finding("peers", "ok", f"{peer} answers{_how(settings)}")


def _how(settings: Settings) -> str:
    return " over TLS" if settings.requires_tls else ""


def _check_token(settings: Settings, accepted: bool) -> Finding:
    if not settings.token:
        if settings.insecure:
            detail = "There is none, and `insecure` lets anyone on the network read and publish"
            return Finding("token", "warn", detail, _MAKE_A_TOKEN)
        return Finding("token", "ok", "There is none, so holders listen only on loopback")
    if accepted and not settings.peers and _coordinator_admits_anyone(settings):
        detail = "It is set here, but the coordinator asks for none"
        return Finding("token", "warn", detail, "restart the coordinator with WEIGHTWIRE_TOKEN")
    if len(settings.token) < _SHORTEST_SAFE_TOKEN:
        detail = "It is short enough to be guessed by whoever overhears a connection"
        return Finding("token", "warn", detail, _MAKE_A_TOKEN)
    return Finding("token", "ok", "It is accepted" if accepted else "It is set, but was not tried")


def _check_address(settings: Settings) -> Finding:
    fix = "set `host` (WEIGHTWIRE_HOST) to an address of this machine that the others can reach"
    if settings.requires_tls and not settings.tls_cert:
        detail = "With no certificate, this process can read only with `serve=False`"
        return Finding("tls", "warn", detail, "set `tls_cert` and `tls_key`")
    node = Node(replace(settings, transport="tcp", load_metrics_url=""))
    try:
        server, _ = node.listen()
        if is_loopback(server.ip) and (far := _first_remote(settings)):
            detail = f"Holders would advertise {server.address}, but {far} is not on loopback"
            return Finding("address", "fail", detail, fix)
        _greet(server.address, settings)
    except Distrusted as error:
        detail = f"Readers would not use a holder at {server.address}, as {error.verdict.cause}"
        return Finding("tls", "fail", detail, error.verdict.way_out)
    except LinkError as error:
        detail = f"Holders would advertise an address that does not answer, as {error}"
        return Finding("address", "fail", detail, f"open its port in the firewall, or {fix}")
    except (InvalidInput, Unavailable) as error:
        return _failure("address", error, fix)
    finally:
        node.close(0)
    whom = "only this machine can reach" if is_loopback(server.ip) else "answers from this machine"
    return Finding("address", "ok", f"A holder advertised {server.address}, which {whom}")


def _first_remote(settings: Settings) -> Address | None:
    for address in settings.peers or settings.server:
        with suppress(OSError):  # The check that dials it says why it has no route.
            if not is_loopback(route_to(address)):
                return address
    return None


def _greet(address: str, settings: Settings) -> None:
    errand = Open(inquiry=Name(model=_NO_MODEL))
    run_errand(settings, address, tokens_of(settings)(), errand, settings.dial_timeout)


def _failure(check: str, error: WeightwireError, otherwise: str) -> Finding:
    """Most errors end with the way out. The system's own messages start with a capital."""
    cause, _, way_out = str(error).rpartition(": ")
    if cause and way_out[:1].islower():
        return Finding(check, "fail", cause, way_out)
    return Finding(check, "fail", str(error), otherwise)
