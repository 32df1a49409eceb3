"""Storage that is written as well as read: a `folder`, or a prefix in a store of `objects`."""

import os

from weightwire.storage import local_path
from weightwire.storage.objects.place import SCHEMES
from weightwire.storage.vaults.base import Entry, Vault
from weightwire.storage.vaults.folder import FolderVault
from weightwire.storage.vaults.objects import ObjectVault

__all__ = ["Entry", "Vault", "open_vault"]


def open_vault(uri: str | os.PathLike[str]) -> Vault:
    """Asks nothing of the network, and creates nothing."""
    if isinstance(uri, str) and not os.path.lexists(uri):
        uri = uri.strip()
        scheme, separator, rest = uri.partition("://")
        if separator and scheme.lower() in SCHEMES:
            return ObjectVault(uri)
        if separator and scheme.lower() != "file" and "/" not in scheme:
            uri = f"{scheme}://{rest.rpartition('@')[2]}"  # It is refused, and its login not shown.
    return FolderVault(local_path(uri, "a folder, or an s3://, gs:// or az:// address"))
