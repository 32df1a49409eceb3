"""What a request names. Nothing that passes here can be a local path, or an address on the web."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from weightwire.errors import InvalidInput
from weightwire.modelexpress.protocol import model_pb2 as pb
from weightwire.storage.hub import address as hub_address
from weightwire.storage.names import is_safe

_SCHEMES = {pb.S3: "s3", pb.GCS: "gs"}
_MAX_NAME_BYTES = 1024
_MAX_REVISION_BYTES = 255


class Asked(NamedTuple):
    model: str  # As the cache names it.
    revision: str  # Empty where it is not pinned.

    @property
    def uri(self) -> str:
        """With no scheme, a folder of that name would win."""
        return "hf://" * is_on_hub(self.model) + self.model

    @classmethod
    def checked(cls, request: pb.ModelDownloadRequest | pb.ModelFilesRequest) -> "Asked":
        name, provider, revision = request.model_name, request.provider, request.revision
        if provider == pb.HUGGING_FACE:
            return cls(_hub_model(name), _hub_revision(revision))
        if provider == pb.NGC:
            raise InvalidInput(
                f"weightwire cannot download from NGC: copy {shown(name)} to S3, GCS or the "
                "Hugging Face Hub, and ask for it there"
            )
        if provider not in _SCHEMES:
            raise InvalidInput(f"There is no provider {provider}: send HUGGING_FACE, S3 or GCS")
        if revision:
            raise InvalidInput(
                f"Only a Hugging Face model has revisions: leave out {shown(revision)}"
            )
        return cls(_objects(name, _SCHEMES[provider]), "")


def is_on_hub(model: str) -> bool:
    return "://" not in model


def checked_paths(paths: Sequence[str]) -> list[str]:
    """In their order, each once."""
    for path in paths:
        if not is_safe(path):
            raise InvalidInput(
                f"{shown(path)} is not a path inside a model: select what ListModelFiles gives"
            )
    return list(dict.fromkeys(paths))


def shown(text: str) -> str:
    """A status travels as a header, which a client refuses beyond a few kilobytes."""
    return repr(text[:100]) + "..." * (len(text) > 100)


def _hub_model(name: str) -> str:
    try:
        if hub_address.parse(name, None).repository == name:
            return name
    except InvalidInput:
        pass  # Its advice is about forms that are not taken here.
    raise InvalidInput(
        f"{shown(name)} is not the name of a Hugging Face model: give ORG/NAME, or choose the "
        "provider S3 or GCS for a bucket"
    )


def _hub_revision(revision: str) -> str:
    if len(revision.encode()) > _MAX_REVISION_BYTES:
        raise InvalidInput(f"{shown(revision)} is too long for a branch, a tag or a commit")
    hub_address.parse("org/name", revision)
    return revision.lower() if hub_address.COMMIT.fullmatch(revision.lower()) else revision


def _objects(name: str, scheme: str) -> str:
    model = name.rstrip("/")
    match = re.fullmatch(rf"{scheme}://\w[\w.-]*(?:/(.*\S))?", model, re.ASCII)
    is_plain = model.isprintable() and len(model.encode()) <= _MAX_NAME_BYTES
    if not (match and is_plain) or (match[1] and not is_safe(match[1])):
        raise InvalidInput(
            f"{shown(name)} is not a model of that provider: give {scheme}://BUCKET/PATH"
        )
    return model
