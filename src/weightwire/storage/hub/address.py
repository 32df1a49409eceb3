"""The ways of naming a model on the Hugging Face Hub, a page's pasted address among them."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from weightwire.errors import InvalidInput

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPOSITORY = rf"(?:{_PART}/)?{_PART}"
_REVISION = r"refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+"
_VIEWS = "tree|blob|resolve|raw|commits?"
_NAME = re.compile(rf"({_REPOSITORY})(?:@({_REVISION}))?(?:/(.+))?", re.ASCII | re.DOTALL)
_PAGE = re.compile(rf"({_REPOSITORY})(?:/(?:{_VIEWS})/({_REVISION})(?:/(.+))?)?", re.ASCII)
_OTHER_KINDS = ("datasets", "spaces", "buckets", "collections", "kernels", "papers", "docs")
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".gguf", ".json")


class HubAddress(NamedTuple):
    repository: str
    revision: str
    path: str  # A subfolder or a file, or empty.

    @property
    def model(self) -> str:
        return f"{self.repository}/{self.path}" if self.path else self.repository


def is_bare_name(text: str) -> bool:
    """ORG/NAME, perhaps with a revision. Anything deeper is more likely a mistyped path."""
    match = _NAME.fullmatch(text.rstrip("/"))
    return bool(match and (match[2] or not (match[3] or text.endswith(_FILE_ENDINGS))))


def page_path(text: str) -> str | None:
    """What follows the host, in the address of a page of the Hub or of HF_ENDPOINT."""
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if endpoint and text.startswith(f"{endpoint}/"):
        text = f"https://{_HOSTS[0]}{text.removeprefix(endpoint)}"
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:
        return None
    return url.path if url.scheme in ("http", "https") and url.hostname in _HOSTS else None


def parse(text: str, revision: str | None, *, is_page: bool = False) -> HubAddress:
    text = text.strip("/")
    if text.startswith("models/") and text.partition("@")[0].count("/") > 1:
        text = text.removeprefix("models/")
    match = (_PAGE if is_page else _NAME).fullmatch(text)
    kind = text.partition("/")[0]
    if not match or kind in _OTHER_KINDS or "--" in match[1] or ".." in match[1]:
        raise InvalidInput(
            f"{text!r} is not the name of a Hub model: give ORG/NAME, or "
            "hf://ORG/NAME@REVISION/SUBFOLDER"
        )
    named, path = unquote(match[2] or ""), match[3] or ""
    if named and revision and named != revision:
        raise InvalidInput(f"{text!r} names another revision than {revision!r}: give only one")
    revision, path = revision or named or "main", unquote(path) if is_page else path
    if not _is_plain(revision):
        raise InvalidInput(f"{revision!r} is not a branch, a tag or a commit")
    if path and not _is_plain(path):
        raise InvalidInput(f"{path!r} is not a subfolder or a file inside a Hub model")
    return HubAddress(match[1], revision, path)


def _is_plain(path: str) -> bool:
    return path.isprintable() and all(part not in ("", ".", "..") for part in path.split("/"))
