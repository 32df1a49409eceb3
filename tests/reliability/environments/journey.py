"""A user's first hour, as a program that runs inside the environment under test.

It takes a checkpoint's folder, a folder to work in, URIs of that checkpoint, and flags for `serve`.
It notes the SHA-256 of all that arrived, by step, and the test compares those with the original.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import weightwire as ww
from tests.support.commands import run, running

HAS_TORCH = importlib.util.find_spec("torch") is not None


def digests_of_files(folder):
    paths = (path for path in Path(folder).iterdir() if path.is_file())
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def digests_of_tensors(tensors):
    return {name: hashlib.sha256(t.contiguous().numpy()).hexdigest() for name, t in tensors.items()}


def output_of(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def hold(checkpoint, servers, parent):
    with ww.connect(servers.recv()) as client:
        client.publish("files", "1", checkpoint)
        if HAS_TORCH:
            from safetensors.torch import load_file

            client.publish("tensors", "1", load_file(checkpoint / "model.safetensors"))
        servers.send("holding")
        parent.close()
        servers.poll(None)


@contextmanager
def holder_and_coordinator(checkpoint, flags):
    """The holder is forked before anything has connected, which spares it the import of torch."""
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("fork").Process(
        target=hold, args=(checkpoint, theirs, ours), daemon=True
    )
    holder.start()
    theirs.close()
    with running("serve", *flags) as ready:
        if "--listen" in flags:
            os.environ["WEIGHTWIRE_SERVER"] = ready["address"]
        ours.send(os.environ.get("WEIGHTWIRE_SERVER"))
        ours.recv()
        yield
        ours.close()
        holder.join()
        assert holder.exitcode == 0


def pull_over(transport, work, arrived):
    with ww.connect(transport=transport, timeout=30) as client:
        holding = client.pull("files", "1", work / transport)
        arrived["files"][transport] = digests_of_files(holding.path)
        if HAS_TORCH:
            holding = client.pull("tensors", "1")
            arrived["tensors"][transport] = digests_of_tensors(holding.tensors)
        return [source.transport for source in holding.report.sources]


def load(client, uri, work):
    holding = client.load(uri)
    if HAS_TORCH:
        return digests_of_tensors(holding.tensors)
    # Without torch, the one way to see loaded tensors is to write them out again.
    from safetensors.numpy import load_file

    holding.save()
    to = work / f"export-{holding.version}"
    output_of("archive", "export", holding.model, holding.version, "--to", to)
    tensors = load_file(to / "model.safetensors")
    return {name: hashlib.sha256(array).hexdigest() for name, array in tensors.items()}


def main(checkpoint, work, uris, flags):
    if HAS_TORCH:
        import torch  # noqa: F401
    arrived = {"files": {}, "tensors": {}}
    with holder_and_coordinator(checkpoint, flags):
        transports = os.environ.get("JOURNEY_TRANSPORTS", "auto,tcp").split(",")
        ways = {transport: pull_over(transport, work, arrived) for transport in transports}
        if not HAS_TORCH:
            os.environ["WEIGHTWIRE_ARCHIVE"] = str(work / "archive")
        with ww.connect(timeout=30) as client:
            for number, uri in enumerate([str(checkpoint), *uris]):
                arrived["tensors"][f"load {uri}"] = load(client, uri, work)
                fetched = client.fetch(uri, work / f"fetch-{number}")
                arrived["files"][f"fetch {uri}"] = digests_of_files(fetched.path)
            pulled = output_of("pull", uri, "--to", work / "command")
            arrived["files"]["command"] = digests_of_files(pulled["path"])
            ways["command"] = [source["transport"] for source in pulled["report"]["sources"]]
    versions = os.environ.get("JOURNEY_VERSIONS", "").split()
    facts = {"uid": os.getuid(), "python": sys.version_info[:2], "ways": ways}
    return arrived | facts | {"versions": {n: importlib.metadata.version(n) for n in versions}}


if __name__ == "__main__":
    checkpoint, work = map(Path, sys.argv[1:3])
    outcome = main(checkpoint, work, *map(json.loads, sys.argv[3:5]))
    (work / "outcome.json").write_text(json.dumps(outcome))  # UCX logs to standard output.
