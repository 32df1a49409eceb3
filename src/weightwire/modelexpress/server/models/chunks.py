"""Files as the chunks that a stock client expects. A stream has about one of them in memory."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from weightwire.errors import WeightwireError
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.modelexpress.protocol.model_pb2 import FileChunk
from weightwire.modelexpress.server.models import copies
from weightwire.modelexpress.server.models.snapshots import Snapshot

log = logging.getLogger(__name__)

DEFAULT_CHUNK_BYTES = 32 << 10
MAX_CHUNK_BYTES = 2 << 20  # Larger ones are no faster, and a client takes any size up to its own.


def chunks_of(
    snapshot: Snapshot,
    folder: Path,
    names: Sequence[str],
    chunk_size: int,
    mend: Callable[[str], None],
) -> Iterator[FileChunk]:
    """`mend` fetches a damaged file again."""
    length = min(chunk_size or DEFAULT_CHUNK_BYTES, MAX_CHUNK_BYTES)
    step = -(-length // BLOCK_BYTES) * BLOCK_BYTES
    commit: str | None = snapshot.revision
    for name in names:
        size, offset = snapshot.sizes[name], 0
        with closing(_mending(folder, name, size, step, mend)) as reads:
            for data in _cut(reads, length) if size else [b""]:
                is_last = offset + len(data) == size
                yield FileChunk(
                    relative_path=name,
                    data=data,
                    offset=offset,
                    total_size=size,
                    is_last_chunk=is_last,
                    is_last_file=is_last and name == names[-1],
                    commit_hash=commit,
                )
                offset, commit = offset + len(data), None


def _mending(
    folder: Path, name: str, size: int, step: int, mend: Callable[[str], None]
) -> Generator[bytes]:
    """What was sent before the damage was right, so the stream goes on from there."""
    sent = 0
    try:
        for data in copies.read(folder, name, size, 0, step):
            yield data
            sent += len(data)
    except copies.Damaged as damage:
        log.warning("%s. Downloading it again.", damage)
        try:
            mend(name)
        except WeightwireError as error:
            raise copies.Damaged(f"{damage}, and downloading it again failed. {error}") from None
        yield from copies.read(folder, name, size, sent, step)


def _cut(reads: Iterator[bytes], length: int) -> Iterator[bytes]:
    """Copies nothing where the reads are that long already."""
    rest = b""
    for data in reads:
        data = rest + data
        end = len(data) - len(data) % length
        for start in range(0, end, length):
            yield data[start : start + length]
        rest = data[end:]
    if rest:
        yield rest
