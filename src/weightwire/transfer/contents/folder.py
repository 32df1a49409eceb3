"""A folder in place of tensors: each file is one shard of bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weightwire import storage
from weightwire.errors import InvalidInput
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.memory.digests import Digests
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.names import storage_content
from weightwire.storage.disk.folder import FolderPlace
from weightwire.storage.fetching.destination import FolderDestination, Spot
from weightwire.storage.names import Choice, catalog_of_files
from weightwire.storage.reading.origin import FilesOrigin
from weightwire.storage.retrier import Retrier


@dataclass
class Folder:
    """What a pull needs to fill one."""

    path: Path  # Where the caller finds the files.
    destination: FolderDestination
    choice: Choice = field(default_factory=Choice)
    catalog: Manifest | None = None  # Where it is known without any source.
    sweeps: bool = False  # Whether what earlier versions have left there goes.
    make_room: Callable[[Mapping[str, int]], None] = lambda sizes: None
    on_install: Callable[[], None] = lambda: None
    on_release: Callable[[], None] = lambda: None

    @classmethod
    def at(cls, path: object, version: Name) -> "Folder":
        """For a version that says nothing of its files but their bytes."""

        def locate(name: str, size: int, content: str) -> Spot:
            is_shared = content == storage_content(version.version)  # By a commit's other folders.
            return Spot(name, f"{version.model} {content}" if is_shared else content)

        root = storage.local_path(path, "a folder").absolute()
        return cls(root, FolderDestination(root, locate), sweeps=True)


def paths_in(folder: Path, manifest: Manifest) -> dict[str, Path]:
    return {name: folder / name for name in manifest.names}


def in_place(place: FolderPlace) -> FolderDestination:
    """Finds every file ready where it lies, unless it has changed since it was listed."""

    def locate(name: str, size: int, content: str) -> Spot:
        file = place.find(name)
        return Spot(name, "", ready=place.folder / name, stamp=file.tag if file else "?")

    return FolderDestination(place.folder, locate, read_only=True)


def hold_folder(path: object) -> tuple[Path, Memory, Digests]:
    """A folder's files as they are now, with their digests."""
    where = storage.local_path(path, "a folder")
    if not where.is_dir():
        raise InvalidInput(f"{str(where)!r} is not a folder: pass the one that has the files")
    origin = FilesOrigin(place := FolderPlace(where), Retrier(0, 0))
    place.require_usable(list(origin.files.values()), Choice())
    catalog = catalog_of_files((file.name, file.size) for file in origin.files.values())
    wanted = Choice().of(catalog, repr(str(where)))
    memory, _, digests = in_place(place).open(wanted, "", digest_all=True)
    return place.folder, memory, digests
