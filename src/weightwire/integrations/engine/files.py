"""A model's small files, and LoRA adapters, from peers. Engines read both from the disk."""

import json
import logging
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from weightwire import aliases
from weightwire.client import Client, connect
from weightwire.errors import InvalidInput, Unavailable, WeightwireError
from weightwire.integrations.engine.options import Options
from weightwire.protocol.names import checked_name
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.objects.place import SCHEMES
from weightwire.transfer.contents.folder import Folder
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
    if (options := _with_aliases(model, options)).checkpoint:
        return Prepared(options)
    if os.path.lexists(model):
        # Engines turn a name into this when they are offline, and so do people.
        if (found := _SNAPSHOT.search(os.path.abspath(model))) and not _has_weights(model):
            name = found[1].replace("--", "/")
            return Prepared(options._replace(checkpoint=f"hf://{name}", revision=found[2]))
        return Prepared(options._replace(checkpoint=os.path.abspath(model)))
    in_bucket, wanted = _is_in_bucket(model), options.revision or revision or None
    try:
        commit, folder, has_hub = _fetch_apart(model, wanted, with_code)
    except WeightwireError as error:
        if in_bucket:
            raise
        log.warning("Leaving the config and the tokenizer to the engine: %s", error)
        return Prepared(options._replace(checkpoint=model, revision=wanted or ""))
    return Prepared(options._replace(checkpoint=model, revision=commit), "" if has_hub else folder)


def _with_aliases(model: str, options: Options) -> Options:
    if aliases.given(name := "MX_REFIT_DESIRED_VERSION_UID") and not options.version:
        raise InvalidInput(
            f"{name} names a ModelExpress version, and this engine would run its checkpoint "
            f"instead: {aliases.ROW_OF[name].way_out}"
        )
    if options.checkpoint or options.revision or _is_in_bucket(model):
        return options
    return options._replace(checkpoint=aliases.value_of("MX_MODEL_URI") or "")


def _fetch_apart(*arguments: object) -> tuple[str, str, bool]:
    """In a process of its own, for the engine may fork, which gRPC and obstore do not survive."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps(arguments)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    ended = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False)
    if ended.returncode:
        raise Unavailable(f"Fetching the model's config ended with {ended.returncode}: see above")
    if isinstance(answer := json.loads(ended.stdout.splitlines()[-1]), str):
        raise Unavailable(answer)
    commit, folder, has_hub = answer
    return commit, folder, has_hub


def _fetch_here(model: str, wanted: str | None, with_code: bool) -> tuple[str, str, bool] | str:
    """The pinned revision, the folder, and whether the engine can reach the Hub. Or an error."""
    in_bucket = _is_in_bucket(model)
    try:
        with connect() as client:
            pinned = client.resolve(model, revision=wanted).version if in_bucket else wanted
            files = fetch_small_files(client, model, pinned, with_code=with_code, serve=False)
    except WeightwireError as error:
        return str(error)
    commit = pinned if in_bucket and pinned else files.version.partition("-")[0]
    # Only a branch that was looked up without a hitch shows that the Hub answers.
    has_hub = not (in_bucket or files.report.fallbacks or commit == wanted or _is_offline())
    return commit, str(files.path), has_hub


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
        folder = Folder.at(lease.path, checked_name(model, version))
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


if __name__ == "__main__":
    print(json.dumps(_fetch_here(*json.loads(sys.argv[1]))))
