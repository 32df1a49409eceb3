"""`StreamModelFiles` from `weightwire serve`, against a bare Python gRPC stream of as many bytes.

Each server has a process of its own, and one client takes them in turn. The bare one sends the same
messages from memory, so it reads no file and checks no digest. Ours reads from the page cache.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np

from benchmarks.rows import LEAST, row, say_rows
from weightwire.cli.worker import Worker
from weightwire.modelexpress.protocol import model_pb2 as pb
from weightwire.modelexpress.protocol.services import LARGE_MESSAGE_BYTES, MODEL
from weightwire.protocol.routes import stubs
from weightwire.settings import parse_size
from weightwire.storage.hub.cache import HubCache

NAME, COMMIT, FILE = "bench/model", "0" * 40, "model.safetensors"
CHUNK_BYTES = 1 << 20
TARGET = 0.7
_DEADLINE_SECONDS = 600


class Bare:
    def __init__(self, nbytes):
        data = os.urandom(CHUNK_BYTES)

        def stream(request, context):
            for offset in range(0, nbytes, CHUNK_BYTES):
                yield pb.FileChunk(relative_path=FILE, data=data, offset=offset, total_size=nbytes)

        handler = grpc.unary_stream_rpc_method_handler(stream, None, pb.FileChunk.SerializeToString)
        routes = grpc.method_handlers_generic_handler(MODEL.path, {"StreamModelFiles": handler})
        self._server = grpc.server(ThreadPoolExecutor(1), [routes])

    def start(self):
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        return f"127.0.0.1:{port}"


def write_model(hub_cache, nbytes):
    """As the Hub's library leaves one, so that no Hub is needed. Returns its digest."""
    cache = HubCache(hub_cache, NAME)
    (snapshot := cache.root / "snapshots" / COMMIT).mkdir(parents=True)
    random, digest = np.random.default_rng(0), hashlib.sha256()
    with open(snapshot / FILE, "wb") as file:
        for _ in range(nbytes // CHUNK_BYTES):
            file.write(data := random.bytes(CHUNK_BYTES))
            digest.update(data)
    tree = {FILE: {"size": nbytes, "lfs_sha256": digest.hexdigest()}}
    cache.remember(COMMIT, COMMIT, tree, is_sure=True)
    return digest.digest()


@contextmanager
def served(scratch):
    """Yields the address and the pid."""
    places = {"HF_HUB_CACHE": str(scratch / "hub"), "WEIGHTWIRE_CACHE_DIR": str(scratch / "cache")}
    command = [sys.executable, "-m", "weightwire", "serve", "--listen", "127.0.0.1:0", "--json"]
    command += ["--origin", "*"]
    env = os.environ | places | {"HF_HUB_OFFLINE": "1", "WEIGHTWIRE_TOKEN": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        try:
            yield json.loads(process.stdout.readline())["address"], process.pid
        finally:
            process.terminate()


@contextmanager
def client_of(address):
    options = [("grpc.max_receive_message_length", LARGE_MESSAGE_BYTES)]
    with grpc.insecure_channel(address, [*options, ("grpc.enable_http_proxy", 0)]) as channel:
        yield stubs(channel, MODEL)


def chunks(client):
    request = pb.ModelFilesRequest(model_name=NAME, chunk_size=CHUNK_BYTES, revision=COMMIT)
    return client["StreamModelFiles"](request, timeout=_DEADLINE_SECONDS)


def rate(client, nbytes):
    began = time.perf_counter()
    if sum(len(chunk.data) for chunk in chunks(client)) != nbytes:
        raise SystemExit("A stream was cut short")
    return nbytes / (time.perf_counter() - began)


def memory(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def measure(nbytes, rounds):
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        expected = write_model(scratch / "hub", nbytes)
        with served(scratch) as (address, _), client_of(address) as client:
            digest = hashlib.sha256()
            for chunk in chunks(client):
                digest.update(chunk.data)
            if digest.digest() != expected:
                raise SystemExit("weightwire delivered wrong bytes")
        shutil.rmtree(scratch / "hub")  # Or writing it back to the disk would disturb the rounds.

        # A second process, whose peak is that of the streams and not of the download's mappings.
        address, pid = stack.enter_context(served(scratch))
        env = {"PYTHONPATH": str(Path(__file__).parents[1])}
        bare = Worker(f"{__spec__.name}:Bare", env=env, arguments={"nbytes": nbytes})
        stack.enter_context(bare)
        stack.callback(bare.process.kill)
        addresses = {"bare": bare.call("start"), "weightwire": address}
        clients = {name: stack.enter_context(client_of(each)) for name, each in addresses.items()}
        before, rates = memory(pid, "VmRSS"), {name: [] for name in clients}
        for client in clients.values():  # gRPC's windows grow during the first.
            rate(client, nbytes)
        for number in range(rounds):
            for name in sorted(clients, reverse=bool(number % 2)):
                rates[name].append(rate(clients[name], nbytes))
        return rates, memory(pid, "VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1GiB", type=parse_size)
    parser.add_argument("--rounds", default=7, type=int)
    options = parser.parse_args()
    nbytes = max(options.size // CHUNK_BYTES, 1) * CHUNK_BYTES
    rates, growth = measure(nbytes, max(options.rounds, 1))
    ratios = [ours / bare for ours, bare in zip(rates["weightwire"], rates["bare"], strict=True)]
    what = f"`StreamModelFiles` of {nbytes / 1e9:.2f} GB: rate, against a bare gRPC stream"
    shown = (f"{statistics.median(rates[name]) / 1e9:.2f} GB/s" for name in ("weightwire", "bare"))
    say_rows([row(what, *shown, statistics.median(ratios), LEAST, TARGET)])
    print(f"- Single rounds range from {min(ratios):.2f} to {max(ratios):.2f}.")
    print(f"- The server's peak memory grew by {growth / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
