"""A checkpoint on the Hugging Face Hub, through `huggingface_hub`, its token and its cache."""

import contextlib
import logging
import re
import sys
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable
from weightwire.layout.manifest import Manifest
from weightwire.storage.checkpoint import Checkpoint
from weightwire.storage.folder import open_folder
from weightwire.storage.listing import INDEX, SINGLE, Listing, choose_files
from weightwire.storage.safetensors import Entry, entries_of
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_REQUEST_SECONDS = 10.0
_DOWNLOADS = 8


class HubOrigin:
    def __init__(self, repository: str, revision: str, patience: float) -> None:
        import huggingface_hub as hub  # Slow to import, and a folder does not need it.
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        self.model = repository
        self._api = hub.HfApi()
        self._offline = hub.constants.HF_HUB_OFFLINE
        self._revision = revision
        self._request_seconds = min(max(patience, 1.0), _REQUEST_SECONDS)
        self._files: set[str] | None = None
        with self._explained():
            validate_repo_id(repository)
        if ".." in revision or revision.startswith("/") or not revision.isprintable():
            raise InvalidInput(f"{revision!r} is not a branch, a tag or a commit")
        self._cache = Path(hub.constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
        self.version = revision if _COMMIT.fullmatch(revision) else self._resolve_branch()

    def catalog(self) -> Manifest:
        if self._cached is not None:
            return self._cached.manifest
        listing = self._listing()
        with self._explained(), ThreadPoolExecutor(_DOWNLOADS) as executor:
            return listing.catalog(list(executor.map(self._remote_entries, listing.files)))[0]

    def open(self) -> Checkpoint:
        if self._cached is not None:
            return self._cached
        listing = self._listing()
        return Checkpoint(self.download(listing.files), listing)

    def download(self, files: Sequence[str]) -> Path:
        """Bring files of this commit into the cache, and return the folder that has them."""
        with self._explained(), ThreadPoolExecutor(_DOWNLOADS) as executor:
            list(executor.map(self._download, files))
        self._remember_branch()
        return self._cache / "snapshots" / self.version

    @cached_property
    def _cached(self) -> Checkpoint | None:
        """The checkpoint in the cache, if it is provably whole: a cache may hold any subset."""
        snapshot = self._cache / "snapshots" / self.version
        if (snapshot / INDEX).exists() or (snapshot / SINGLE).exists():
            with contextlib.suppress(NotFound):
                return open_folder(snapshot)
        return None

    def _resolve_branch(self) -> str:
        try:
            return self._ask(self._revision)
        except Unavailable as error:
            try:
                commit = (self._cache / "refs" / self._revision).read_text().strip()
            except (OSError, ValueError):
                raise Unavailable(
                    f"{error}; to read it from a peer, give its commit as the revision"
                ) from None
            if not _COMMIT.fullmatch(commit):
                raise
            if not self._offline:
                log.warning("Cannot reach the Hub: using the cached commit of %r.", self.model)
            return commit

    def _remember_branch(self) -> None:
        """Downloads name the commit, so the library does not note the branch for offline use."""
        if self._revision != self.version:
            reference = self._cache / "refs" / self._revision
            draft = self._cache / f".{uuid.uuid4().hex}"
            with contextlib.suppress(OSError):  # A read-only cache is common, and still usable.
                reference.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(self.version)
                draft.replace(reference)

    def _ask(self, revision: str) -> str:
        with self._explained():
            info = self._api.model_info(
                self.model, revision=revision, timeout=self._request_seconds
            )
        if not _COMMIT.fullmatch(info.sha or ""):
            raise Unavailable(f"The Hub named no commit for {self.model!r}: check HF_ENDPOINT")
        self._files = {file.rfilename for file in info.siblings or ()}
        return str(info.sha)

    def _listing(self) -> Listing:
        if self._files is None:
            self._ask(self.version)
        with self._explained():
            return choose_files(
                f"The Hub model {self.model!r}",
                self._files or (),
                lambda name: self._download(name).read_bytes(),
            )

    def _download(self, file: str) -> Path:
        return Path(self._api.hf_hub_download(self.model, file, revision=self.version))

    def _remote_entries(self, file: str) -> list[Entry]:
        header = self._api.parse_safetensors_file_metadata(self.model, file, revision=self.version)
        listed = {name: vars(tensor) for name, tensor in header.tensors.items()}
        return entries_of(f"{file!r} of {self.model!r}", listed)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        name = repr(self.model)
        try:
            yield
        except errors.HFValidationError:
            raise InvalidInput(f"{name} is not the name of a Hub model, like ORG/NAME") from None
        except errors.GatedRepoError:
            raise Unauthorized(
                f"The Hub model {name} is gated: accept its terms, and set HF_TOKEN"
            ) from None
        except errors.RepositoryNotFoundError:
            raise NotFound(
                f"There is no folder {name}, and no Hub model of that name that you may see: "
                "check the name, or set HF_TOKEN if it is private"
            ) from None
        except errors.RevisionNotFoundError:
            raise NotFound(f"The Hub model {name} has no revision {self._revision!r}") from None
        except errors.SafetensorsParsingError as error:
            raise InvalidInput(f"The Hub model {name} is damaged: {_first_line(error)}") from None
        except _connection_errors() as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise Unauthorized(f"The Hub refuses {name} ({status}): check HF_TOKEN") from None
            if status == 404:
                raise NotFound(
                    f"There is no folder {name}, and the Hub lacks it or a file of it"
                ) from None
            raise Unavailable(
                f"{name} is not a folder, and cannot be fetched from the Hub "
                f"({_first_line(error)}): check the network, HF_HUB_OFFLINE and the cache's disk"
            ) from None


def _connection_errors() -> tuple[type[Exception], ...]:
    """`huggingface_hub` lets through the errors of its HTTP library, which varies by version."""
    libraries = (sys.modules.get(name) for name in ("httpx", "httpx2"))
    return (OSError, *(library.HTTPError for library in libraries if library))


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0].partition(". ")[0]) or type(error).__name__
