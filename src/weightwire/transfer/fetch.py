"""Fetching: a pull of an origin's files, into a folder that suits where they come from."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from weightwire import storage
from weightwire.errors import Unavailable
from weightwire.fabric.place import network_id
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.names import checked_name, show
from weightwire.storage.base import File
from weightwire.storage.cache import Cache
from weightwire.storage.folder import FolderPlace
from weightwire.storage.hub import HubPlace
from weightwire.storage.inbox import Inbox, Spot
from weightwire.storage.names import FILES, Choice
from weightwire.storage.origin import FilesOrigin
from weightwire.telemetry import Operation
from weightwire.transfer.folder import Folder, in_place
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.pull import Options, pull

log = logging.getLogger(__name__)


def pin_files(node: Node, uri: object, revision: object, timeout: float) -> FilesOrigin:
    reach = node.reach(timeout)
    origin = storage.pin(uri, revision, reach, FilesOrigin)
    if isinstance(place := origin.place, HubPlace) and not place.is_whole:
        with suppress(Unavailable):  # A peer with the commit knows better than part of it does.
            name = Name(model=place.model, version=place.commit, variant=FILES)
            if node.directory.find(name, network_id(), "", 0, None).version.holders:
                place.leave_to_peers()
                return FilesOrigin(place, reach.first_effort())
    return origin


def fetch(
    node: Node,
    origin: FilesOrigin,
    to: Path | None,
    choice: Choice,
    options: Options,
    clock: Operation,
    *,
    spares_hub_cache: bool = False,
) -> Holding:
    """With `spares_hub_cache`, a Hub model goes into our own cache, unless it is there already."""
    name, place = checked_name(origin.model, origin.version, FILES), origin.place
    clock.facts |= {"model": name.model, "version": name.version}
    files, catalog = (origin.files, origin.open().manifest) if origin.is_listed else ({}, None)
    wanted = None if catalog is None else choice.of(catalog, show(name))
    locate = partial(_plain_spot, origin.model, files)
    with ExitStack() as on_failure:
        if isinstance(place, FolderPlace) and (to is None or to.resolve() == place.folder):
            folder = Folder(place.folder, in_place(place))
        elif to is not None:
            folder = Folder(to, Inbox(to, locate))
        elif isinstance(place, HubPlace) and (
            not spares_hub_cache
            or (wanted and not any(place.is_remote(files[each]) for each in wanted.names))
        ):
            snapshot = place.cache.root / "snapshots" / place.commit / place.prefix
            folder = Folder(snapshot, Inbox(place.cache.root, partial(_hub_spot, place, files)))
            folder.on_install = partial(_remember, place)
        else:
            lease = (cache := Cache(node.settings)).enter(name.model, name.version)
            on_failure.callback(lease.close)
            folder = Folder(lease.path, Inbox(lease.path, locate))
            folder.make_room, folder.on_release = partial(cache.reserve, lease), lease.close
        folder.choice, folder.catalog = choice, catalog
        holding = pull(node, name, origin, folder, options, clock)
        on_failure.pop_all()
    return holding


def _plain_spot(model: str, files: Mapping[str, File], name: str, size: int, content: str) -> Spot:
    """A file that keeps its own tag is kept from one version to the next."""
    return Spot(name, f"{model} {files[name].tag if name in files else content}")


def _hub_spot(
    place: HubPlace, files: Mapping[str, File], name: str, size: int, content: str
) -> Spot:
    file = files.get(name, File(name, size, content))
    path, link = place.cache.place_for(place.commit, place.prefix + name, file.tag)
    ready = place.copy_of(file)
    is_blob = ready is None or ready == place.cache.root / path
    return Spot(path, file.tag, link if is_blob else "", ready)


def _remember(place: HubPlace) -> None:
    try:
        place.remember()
    except OSError as error:  # A read-only cache is common, and still usable.
        log.warning(
            "The cache cannot note that %r of %r is %s (%s): give that as the revision offline.",
            *(place.address.revision, place.model, place.commit, error.strerror),
        )
