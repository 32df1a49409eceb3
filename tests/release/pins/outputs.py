"""The keys of the JSON that commands print, from running them on the recorded files."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from typer.testing import CliRunner

import weightwire as ww
from tests.release.pins.python import ROOT
from tests.release.recorded import files, stores
from tests.support.commands import started, when_ready
from weightwire.cli.app import app
from weightwire.cli.doctor import run as doctor
from weightwire.integrations.compile_caches import CompileCaches

ARCHIVE = ROOT / "tests/storage/archive/format-1"

_KEYED_BY_USERS = ("metadata", "place", "slots", "identity", "key")
_KINDS = {dict: "object", list: "list", str: "text", bool: "boolean", type(None): ""}


def printed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def json_keys():
    with tempfile.TemporaryDirectory() as scratch:
        outputs = _outputs(Path(scratch))
    facts = {}
    for name, value in outputs.items():
        for key, kind in _keys(f"{name}: ", value):
            facts[key] = kind or facts.get(key, "")
    return facts


def _outputs(scratch):
    cache = ["--cache-dir", files.copy_of("cache", scratch)]
    archive = ["--archive", shutil.copytree(ARCHIVE, scratch / "archive")]
    export = ["org/Policy", "step 2", "--to", folder := scratch / "exported"]
    outputs = {
        "cache list": printed("cache", "list", *cache),
        "cache verify": printed("cache", "verify", *cache),
        "archive list": printed("archive", "list", *archive),
        "archive verify": printed("archive", "verify", *archive),
        "archive prune": printed("archive", "prune", "--keep", 1, "--dry-run", *archive),
        "archive export": printed("archive", "export", *export, *archive),
    }
    printed_by_prune = printed("archive", "prune", "--keep", 0, "--dry-run", *archive)
    outputs["archive prune"]["removed"] = printed_by_prune["removed"]
    # Its checks of the machine take seconds, and give findings of the same kind.
    with (
        mock.patch.dict(os.environ, MX_UNHEARD_OF="1"),
        mock.patch.object(doctor, "_check_machine", return_value=[]),
    ):
        outputs["doctor"] = printed("doctor")

    with (
        stores.coordinator_on(stores.restore_sqlite(scratch)) as settings,
        mock.patch.dict(os.environ, WEIGHTWIRE_TOKEN=settings.token),
    ):
        outputs["status"] = printed("status", "--server", settings.server)

    with started("serve", "--http", "127.0.0.1:0", "--listen", "127.0.0.1:0") as process:
        outputs["serve"] = when_ready(process)
        server = ["--server", outputs["serve"]["address"]]
        outputs["pull"] = printed("pull", folder, "--to", scratch / "pulled", *server)
        logged = {"stderr": subprocess.PIPE, "WEIGHTWIRE_LOG_FORMAT": "json"}
        with started("seed", folder, *server, *cache, **logged) as seed:
            outputs["seed"] = when_ready(seed)
            lines = map(json.loads, seed.stderr)
            outputs["a line of the log"] = next(line for line in lines if "operation" in line)
        with (
            mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(scratch / "triton")),
            ww.connect(server[1], compile_caches="triton", cache_dir=cache[1]) as client,
            CompileCaches(client, "model") as caches,
        ):
            caches.install()
            outputs["CompileCaches.report()"] = caches.report()
    return outputs


def _keys(path, value):
    for name, item in value.items():
        yield path + name, _KINDS.get(type(item), "number")
        if isinstance(item, dict) and name not in _KEYED_BY_USERS:
            yield from _keys(f"{path}{name}.", item)
        for each in item if isinstance(item, list) else ():
            yield from _keys(f"{path}{name}[].", each) if isinstance(each, dict) else ()
