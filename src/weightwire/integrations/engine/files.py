"""A model's small files, and LoRA adapters, from peers. Engines read both from the disk."""

import logging
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from weightwire.client import Client, connect
from weightwire.errors import InvalidInput, WeightwireError
from weightwire.integrations.engine.options import Options
from weightwire.storage.cache import Cache
from weightwire.storage.objects import SCHEMES
from weightwire.transfer.folder import Folder
from weightwire.transfer.holding import Holding

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.yaml")
_SNAPSHOT = re.compile(r"/models--(.+?)/snapshots/([0-9a-f]{40}|[0-9a-f]{64})/?$")


class Prepared(NamedTuple):
    options: Options
    """With the checkpoint pinned, so that all ranks load the same one."""
    folder: str = ""
    """For the engine to read in place of the model's name, if it could not by itself."""


def prepare(model: str, revision: str | None, options: Options, *, with_code: bool) -> Prepared:
    """In the engine's first process, before it reads the config."""
    if options.checkpoint:
        return Prepared(options)
    if os.path.lexists(model):
        # Engines turn a name into this when they are offline, and so do people.
        if (found := _SNAPSHOT.search(os.path.abspath(model))) and not _has_weights(model):
            name = found[1].replace("--", "/")
            return Prepared(options._replace(checkpoint=f"hf://{name}", revision=found[2]))
        return Prepared(options._replace(checkpoint=os.path.abspath(model)))
    in_bucket, wanted = _is_in_bucket(model), options.revision or revision or None
    try:
        with connect() as client:  # The engine may fork, so this process serves nothing.
            pinned = client.resolve(model, revision=wanted).version if in_bucket else wanted
            files = fetch_small_files(client, model, pinned, with_code=with_code, serve=False)
    except WeightwireError as error:
        if in_bucket:
            raise
        log.warning("Leaving the config and the tokenizer to the engine: %s", error)
        return Prepared(options._replace(checkpoint=model, revision=wanted or ""))
    commit = pinned if in_bucket and pinned else files.version.partition("-")[0]
    # Only a branch that was looked up without a hitch shows that the engine can reach the Hub.
    has_hub = not (in_bucket or files.report.fallbacks or commit == wanted or _is_offline())
    options = options._replace(checkpoint=model, revision=commit)
    return Prepared(options, "" if has_hub else str(files.path))


def fetch_small_files(
    client: Client, uri: str, revision: str | None, *, with_code: bool, serve: bool
) -> Holding:
    include = [*SMALL_FILES, *(["*.py"] if with_code else [])]
    return client.fetch(uri, revision=revision, include=include, serve=serve)


def fetch_adapter(client: Client, model: str, version: str, timeout: float | None) -> Holding:
    """Into the cache, where every rank and the server itself find it under one path."""
    names = client.describe(model, version, timeout=timeout).tensors
    if "adapter_config.json" not in names:
        raise InvalidInput(
            f"There is no adapter_config.json in version {version!r} of {model!r}: publish the "
            "Path of the folder that `save_pretrained` wrote"
        )
    with ExitStack() as on_failure:
        lease = (cache := Cache(client._settings)).enter(model, version)
        on_failure.callback(lease.close)
        folder = Folder.at(lease.path)
        folder.make_room = partial(cache.reserve, lease, before_evicting=lambda: None)
        folder.on_release = lease.close
        holding = client.pull(model, version, folder, timeout=timeout)
        on_failure.pop_all()
    return holding


def _has_weights(folder: str) -> bool:
    return any(Path(folder).glob("*.safetensors"))


def _is_in_bucket(uri: str) -> bool:
    return "://" in uri and uri.partition("://")[0].lower() in SCHEMES


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)
