"""The contract of a place that checkpoints come from."""

from typing import Protocol

from weightwire.layout.manifest import Manifest
from weightwire.storage.checkpoint import Checkpoint


class Origin(Protocol):
    """One pinned checkpoint. Pinning it has fetched no tensor, because a peer may have them all."""

    model: str
    """A URI that leads here from any working directory."""
    version: str
    """Changes whenever the bytes do. Given as the revision, it pins this checkpoint again."""

    def catalog(self) -> Manifest:
        """Its tensors, from the headers alone."""

    def open(self) -> Checkpoint: ...
