"""Fetching: a pull of an origin's files, into a folder that suits where they come from."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from weightwire import storage
from weightwire.errors import InvalidInput, Unavailable
from weightwire.fabric.machine import network_id
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.names import checked_name, show
from weightwire.storage.base import File
from weightwire.storage.disk.folder import FolderPlace
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.fetching.destination import FolderDestination, Spot
from weightwire.storage.hub.place import HubPlace
from weightwire.storage.names import FILES, Choice
from weightwire.storage.reading.origin import FilesOrigin
from weightwire.telemetry import Operation
from weightwire.transfer.contents.folder import Folder, in_place
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.verbs.pull import pull
from weightwire.transfer.verbs.pull_job import Options


def pin_files(node: Node, uri: object, revision: object, timeout: float) -> FilesOrigin:
    reach = node.reach(timeout)
    origin = storage.pin(uri, revision, reach, FilesOrigin)
    place = origin.place
    # A peer with the commit knows better than part of it does.
    if isinstance(place, HubPlace) and not place.is_whole and _is_held(node, origin, place.commit):
        place.leave_to_peers()
        return FilesOrigin(place, reach.first_retrier())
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
    only_own_cache: bool = False,
) -> Holding:
    """With `spares_hub_cache`, a Hub model goes into our own cache, unless it is there already.

    With `only_own_cache` it is copied even then, and so has a lease and a journal.
    """
    name, place = checked_name(origin.model, origin.version, FILES), origin.place
    clock.facts |= {"model": name.model, "version": name.version}
    files = origin.files if origin.is_listed else {}
    wanted = [file for file in files.values() if choice.takes(file.name)]
    with clock.during("digests"):
        place.require_usable(wanted, choice)
    catalog = origin.open().manifest if files else None
    if catalog is not None:
        choice.of(catalog, show(name))  # Its refusals come before any folder is made.
    locate = partial(_plain_spot, origin, files)
    with ExitStack() as on_failure:
        if isinstance(place, FolderPlace) and (to is None or to.resolve() == place.folder):
            folder = Folder(place.folder, in_place(place))
        elif to is not None:
            _require_apart(origin, to)
            folder = Folder(to, FolderDestination(to, locate), sweeps=place.is_whole)
        elif (
            isinstance(place, HubPlace)
            and not only_own_cache
            and (not spares_hub_cache or (wanted and not any(map(place.is_remote, wanted))))
        ):
            folder = _in_hub_cache(place, files, wanted)
        else:
            lease = (cache := Cache(node.settings)).enter(name.model, name.version)
            on_failure.callback(lease.close)
            folder = Folder(
                lease.path, FolderDestination(lease.path, locate), on_release=lease.close
            )
            try_origin = partial(_try_origin, node, origin, wanted, options.timeout)
            folder.make_room = partial(cache.reserve, lease, before_evicting=try_origin)
            if isinstance(place, HubPlace):
                folder.on_install = partial(place.remember, in_hub_cache=False)
        folder.choice, folder.catalog = choice, catalog
        holding = pull(node, name, origin, folder, options, clock)
        on_failure.pop_all()
    return holding


def _is_held(node: Node, origin: FilesOrigin, version: str) -> bool:
    with suppress(Unavailable):
        name = Name(model=origin.model, version=version, variant=FILES)
        return bool(node.directory.find(name, network_id(), "", 0, None).version.holders)
    return False


def _try_origin(node: Node, origin: FilesOrigin, wanted: list[File], timeout: float) -> None:
    """A place may list what it then refuses, and nothing should be evicted for that."""
    largest = max(wanted, key=lambda file: file.size, default=None)
    if largest is not None and largest.size and not _is_held(node, origin, origin.version):
        origin.place.read(largest, 0, 1, node.reach(timeout).first_retrier())


def _require_apart(origin: FilesOrigin, to: Path) -> None:
    place = origin.place
    if isinstance(place, FolderPlace) and not place.entry and place.folder in to.resolve().parents:
        raise InvalidInput(f"{str(to)!r} is inside {place.model!r}: fetch it to somewhere else")


def _in_hub_cache(place: HubPlace, files: Mapping[str, File], wanted: list[File]) -> Folder:
    if place.address.path and not files:
        raise Unavailable(
            f"Only the Hub can say where in its cache {place.model!r} belongs, and it cannot be "
            "asked: name a folder to fetch it to"
        )
    snapshots = place.cache.root / "snapshots"
    with suppress(OSError):  # Its library takes a model without that for a damaged one.
        snapshots.mkdir(parents=True, exist_ok=True)
    if any(map(place.is_remote, wanted)) and not os.access(place.cache.root, os.W_OK):
        raise InvalidInput(
            f"This user cannot write to {str(place.cache.root)!r}, in the Hub's cache: point "
            "HF_HUB_CACHE elsewhere, or name a folder with `to` (--to)"
        )
    for file in wanted:
        if place.copy_of(file) is None:
            place.cache.keep_edits(place.commit, place.prefix + file.name)
    destination = FolderDestination(place.cache.root, partial(_hub_spot, place, files))
    remember = partial(place.remember, in_hub_cache=True, fetched=wanted)
    return Folder(snapshots / place.commit / place.prefix, destination, on_install=remember)


def _plain_spot(
    origin: FilesOrigin, files: Mapping[str, File], name: str, size: int, content: str
) -> Spot:
    """A file that keeps its own tag is kept from one version to the next."""
    tag = files[name].tag if name in files else content
    return Spot(name, f"{origin.model} {tag}", hash=tag if origin.place.commit else "")


def _hub_spot(
    place: HubPlace, files: Mapping[str, File], name: str, size: int, content: str
) -> Spot:
    file = files.get(name, File(name, size, content))
    path, link = place.cache.place_for(place.commit, place.prefix + name, file.tag)
    ready = place.copy_of(file)
    is_blob = ready is None or ready == place.cache.root / path
    return Spot(path, file.tag, link if is_blob else "", ready, hash=file.tag)
