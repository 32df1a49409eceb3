"""`status`, `retire` and `drain`, which hold nothing themselves."""

import time
from collections.abc import Sequence
from contextlib import closing

from weightwire.addresses import is_ip, is_private_to_host, parse_address
from weightwire.cli import status, stock_status
from weightwire.cli.output import note, say, say_json, say_table
from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable, first_few
from weightwire.fabric.machine import network_id
from weightwire.protocol import auth
from weightwire.protocol.coordinator_pb2 import Version
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.protocol.keyring import tokens_of
from weightwire.protocol.names import checked_name, show
from weightwire.protocol.peer_pb2 import Open, Reply
from weightwire.settings import Settings, timeout_argument
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import Retrier
from weightwire.transfer.reading.handshake import Refused, is_about_token, run_errand
from weightwire.transport.channel import LinkError
from weightwire.transport.tcp import NobodyListens

_PATIENCE_SECONDS = 2.5  # Somebody is waiting at a terminal.
_POLL_SECONDS = 0.1


def listed_versions(settings: Settings, model: str = "") -> Sequence[Version]:
    with closing(DirectoryClient(settings)) as directory:
        return directory.list(model, _PATIENCE_SECONDS)


def show_status(server: str | None, as_json: bool) -> None:
    settings = Settings.gather({"server": server})
    versions, stock = listed_versions(settings), stock_status.survey(settings, _PATIENCE_SECONDS)
    if as_json:
        ours = {"server": str(settings.server), "versions": list(map(status.as_json, versions))}
        return say_json(ours | {"modelexpress": stock_status.as_json(stock)})
    if versions:
        status.say_tables(versions, settings.topology_levels)
    elif not (stock.sources or stock.versions):
        say(f"The coordinator at {settings.server} lists no versions.")
    for number, table in enumerate(stock_status.tables(stock, settings.topology_levels)):
        if number or versions:
            say("")
        say_table(table)


def retire_version(server: str | None, archive: str | None, model: str, version: str) -> None:
    settings = Settings.gather({"server": server, "archive": archive})
    name, retrier = checked_name(model, version), Retrier(_PATIENCE_SECONDS, settings.stall_timeout)
    if settings.archive:
        with closing(DirectoryClient(settings)) as directory:
            directory.require_publish(model)
    was_archived = settings.archive and Archive(settings.archive).retire(model, version, retrier)
    try:
        listed = listed_versions(settings, model)
    except Unavailable as error:
        if not was_archived:
            raise
        return say(f"Retired {show(name)} in the archive alone. {error}.")
    if not (was_archived or any(v.record.name.version == version for v in listed)):
        raise NotFound(f"There is no {show(name)}: `weightwire status` lists those that there are")
    with closing(DirectoryClient(settings)) as directory:
        directory.retire(model, version, _PATIENCE_SECONDS)
    say(f"Retired {show(name)}.")


def drain_holder(server: str | None, holder: str, timeout: float | None) -> None:
    settings = Settings.gather({"server": server})
    seconds = timeout_argument(timeout, settings)
    deadline, readers = (
        time.monotonic() + seconds,
        dict.fromkeys(_addresses_of(holder, settings), 0),
    )
    told = 0
    while True:
        readers = {address: _drain(address, settings, count) for address, count in readers.items()}
        if not (readers := {address: count for address, count in readers.items() if count}):
            return say(f"Drained {holder}: it has no readers, and takes no more.")
        left = sum(readers.values())
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"{holder} takes no more readers, but still has {left} after {seconds:g} s: "
                "`weightwire status` shows who. It is no longer listed by name, so to wait "
                f"longer, drain {first_few(list(readers))} with a larger --timeout"
            )
        if left != told:
            note(f"Waiting for {(told := left)} of its readers.")
        time.sleep(_POLL_SECONDS)


def _addresses_of(holder: str, settings: Settings) -> list[str]:
    """An IP address needs no coordinator. Anything else, such as `trainer:0`, may be a name."""
    try:
        address = parse_address(holder)
    except ValueError:
        address = None
    if address and (is_ip(address.host) or address.host == "localhost"):
        return [str(address)]
    try:
        versions = listed_versions(settings)
    except Unavailable:
        if address is None:
            raise
        versions = []
    listed = (member for v in versions for member in (*v.holders, *v.readers))
    if not (named := [member for member in listed if member.name == holder and member.address]):
        if address is None:
            raise NotFound(
                f"No holder is named {holder!r}: give a name that `weightwire status` lists, "
                "or HOST:PORT"
            )
        return [str(address)]
    if far := [h for h in named if is_private_to_host(h.address) and h.network != network_id()]:
        where = first_few([h.address for h in far])
        raise InvalidInput(f"{holder} listens at {where} of another host: run this there")
    return sorted({h.address for h in named})


def _drain(address: str, settings: Settings, had_readers: int) -> int:
    try:
        reply = _ask_to_drain(address, settings)
    except LinkError as error:
        if is_about_token(error):
            raise Unauthorized(
                f"At {address}, {error}: set WEIGHTWIRE_TOKEN to its own, or the coordinator's"
            ) from None
        if had_readers and isinstance(error, NobodyListens):
            return 0  # It has exited.
        raise Unavailable(
            f"The holder at {address} was not drained, as {error}: check `weightwire status`"
        ) from None
    return reply.draining.readers


def _ask_to_drain(address: str, settings: Settings) -> Reply:
    """A holder that has a token of its own also takes a key that comes of the coordinator's."""
    tokens, errand, seconds = tokens_of(settings)(), Open(drain=True), settings.dial_timeout
    try:
        return run_errand(settings, address, tokens, errand, seconds)
    except Refused as refusal:
        if not refusal.owner:
            raise
        keys = [auth.drain_key(token, refusal.owner) for token in tokens]
    return run_errand(settings, address, keys, errand, seconds)
