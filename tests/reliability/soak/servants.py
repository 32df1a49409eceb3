"""What runs in the fleet's processes. Each call answers with the fields of an `Outcome`."""

import ctypes
import errno
import faulthandler
import gc
import logging
import os
import random
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import weightwire as ww
from tests.reliability.soak import bugs, weights
from tests.reliability.soak.weights import FILES, SHAPES
from weightwire.coordinator.rpc import threads

_WHOLE = slice(None), slice(None)
_SPOILED_WORDS = 8
_M_ARENA_MAX = -8
_CLIENTS_NICENESS = (
    5  # The switch and the directory serve them all, and must not queue behind them.
)


@contextmanager
def _outcome():
    """Any error that is not one of ours ends the process."""
    outcome = {"began": time.monotonic()}
    try:
        yield outcome
    except ww.WeightwireError as error:
        outcome |= {"error": type(error).__name__, "text": str(error)}
        outcome["dirty"] = getattr(error, "dirty", False)
    outcome["ended"] = time.monotonic()


def _facts_of(report):
    return {
        "text": " ".join([*(source.name for source in report.sources), *report.fallbacks]),
        "transports": sorted({source.transport for source in report.sources}),
        "by_delta": 0 < report.wire_bytes < report.nbytes / 4,
    }


def _dial_through(switch, name, ports):
    """As a SOCKS library would. gRPC and Valkey's client are given ports of the switch instead."""
    dial = socket.create_connection

    def create_connection(address, timeout):
        if address[1] not in ports:
            return dial(address, timeout)
        with ExitStack() as on_failure:
            sock = on_failure.enter_context(dial(("127.0.0.1", switch), timeout))
            sock.sendall(f"{name} {address[1]}\n".encode())
            if not sock.recv(1):
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            on_failure.pop_all()
        return sock

    socket.create_connection = create_connection


def _die_of(failure):
    sys.__excepthook__(failure.exc_type, failure.exc_value, failure.exc_traceback)
    os._exit(1)


class Servant:
    _OBJECTS = "objects"

    def prepare(self, seed, log, bug):
        self._seed = seed
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 2)
        logging.basicConfig(format="%(asctime)s %(name)s %(message)s", level=logging.WARNING)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        threading.excepthook = _die_of
        torch.set_num_threads(1)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # `malloc_trim` leaves megabytes in each other.
        gc.freeze()  # Or each collection would copy the fork server's pages.
        if bug:
            bugs.BUGS[bug].plant()
        return {}

    def rest(self):
        return {}

    def measure(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        status = dict(x.split(":", 1) for x in Path("/proc/self/status").read_text().splitlines())
        usage = {
            "KiB": int(status["RssAnon"].split()[0]),
            self._OBJECTS: sys.getallocatedblocks(),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": int(status["Threads"]),
        }
        return {"usage": usage}


class Coordinator(Servant):
    _OBJECTS = "a coordinator's objects"

    def start(self, listen, settings):
        threads._IDLE_SECONDS = 0.5  # Or the count of its threads would be that of the last burst.
        with _outcome() as outcome:
            self._coordinator = ww.serve(listen, **settings)
        return outcome


class _Client(Servant):
    def start(self, switch, slot, ports, settings):
        os.nice(_CLIENTS_NICENESS)
        _dial_through(switch, slot, ports)
        self._client, self._holdings = ww.connect(**settings), {}
        self._client._node.listen()  # Or one that first serves late would seem to have grown.
        return {}

    def rest(self):
        """Lets go of all that it keeps on purpose: its holdings, buffers and idle connections."""
        while self._holdings:
            self._holdings.popitem()[1].release(timeout=0)
        node = self._client._node
        node.pool.clear()
        node.serving_pool.clear()
        for way in list(node.connections._kept):
            node.connections.forget(way)
        return {}

    def spoil(self, key, seed):
        """Flips bits behind the back of a holding."""
        chance = random.Random(seed)
        for held in self._holdings[key].tensors.values():
            if isinstance(held, Path):
                with held.open("r+b") as file:
                    at = chance.randrange(held.stat().st_size)
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 4]), at)
                continue
            tensor = held.tensor if isinstance(held, ww.Shard) else held
            words = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).numpy()
            for _ in range(_SPOILED_WORDS):
                words[tuple(map(chance.randrange, words.shape))] ^= 1 << chance.randrange(14)
        return {}


class Trainer(_Client):
    def publish(self, model, step, rank, world_size, run, delta):
        shards, memory = {}, []
        for at, (name, shape) in enumerate(SHAPES[model].items()):
            box = weights.box_of(shape, at % 2, rank, world_size)
            memory.append(weights.values(self._seed, model, step, name, box))
            shards[name] = weights.as_shard(memory[-1], box, shape)
        place = {"rank": rank, "world_size": world_size, "run": run}
        with _outcome() as outcome:
            holding = self._client.publish(model, f"step-{step}", shards, delta=delta, **place)
            self._holdings[step] = holding
        for words in memory if delta else ():
            words[:] = 0  # Training goes on.
        return outcome

    def wait_for_readers(self, step, count, timeout):
        with _outcome() as outcome:
            self._holdings[step].wait_for_readers(count, timeout=timeout)
        return outcome

    def release(self, step, overwrite, timeout):
        holding = self._holdings.pop(step)
        with _outcome() as outcome:
            holding.release(timeout=timeout)
        for held in holding.tensors.values() if overwrite else ():
            (held.tensor if isinstance(held, ww.Shard) else held).zero_()
        return outcome

    def retire(self, model, step):
        with _outcome() as outcome:
            self._client.retire(model, f"step-{step}")
        return outcome


class Reader(_Client):
    def furnish(self, layout, staged, origins, folder):
        self._layout, self._staged = layout, staged
        self._origins, self._folder = Path(origins), Path(folder)
        has_memory = layout not in ("new", "stream")
        self._destinations = {
            model: weights.Destination(self._seed, model, layout) for model in SHAPES if has_memory
        }
        for folder in range(weights.FOLDERS):
            weights.files(self._seed, folder)
        return {}

    def pull(self, model, step, timeout):
        """The holding before it is left for the product to release, where the two overlap."""
        previous = self._holdings.pop(model, None)
        if model == FILES:
            outcome = self._fetch(step, timeout)
        elif model in self._destinations:
            outcome = self._pull_in_place(model, step, timeout)
        else:
            outcome = self._pull_new(model, step, timeout)
        if previous is not None:
            previous.release(timeout=0)
        return outcome

    def wait(self, model, step, timeout):
        with _outcome() as outcome:
            self._client.wait(model, f"step-{step}", timeout=timeout)
        return outcome

    def spoil(self, key, seed):
        if key in self._destinations:
            self._destinations[key].step = None
        return super().spoil(key, seed)

    def _pull_in_place(self, model, step, timeout):
        destination = self._destinations[model]
        options = {"cast": self._layout == "cast", "staged": self._staged, "timeout": timeout}
        with _outcome() as outcome:
            holding = self._client.pull(model, f"step-{step}", destination.into, **options)
            self._holdings[model] = holding
            if self._staged:
                holding.apply()
            outcome |= _facts_of(holding.report)
            destination.step = step
        if outcome.get("dirty"):
            destination.step = None
        if destination.step is not None:  # A failure that is not dirty must have left it alone.
            outcome["wrong"] = destination.differences(destination.step)
        return outcome

    def _pull_new(self, model, step, timeout):
        tensors = {}
        with _outcome() as outcome:
            if self._layout == "stream":
                tensors.update(self._client.stream(model, f"step-{step}", timeout=timeout))
            else:
                holding = self._client.pull(model, f"step-{step}", timeout=timeout)
                self._holdings[model], tensors = holding, holding.tensors
                outcome |= _facts_of(holding.report)
        missing = () if "error" in outcome else SHAPES[model].keys() - tensors.keys()
        outcome["wrong"] = [f"{name} is missing" for name in missing]
        for name, tensor in tensors.items():
            expected = weights.values(self._seed, model, step, name, _WHOLE)
            outcome["wrong"] += weights.differences(name, weights.as_words(tensor), expected)
        return outcome

    def _fetch(self, folder, timeout):
        with _outcome() as outcome:
            holding = self._client.fetch(self._origins / str(folder), self._folder, timeout=timeout)
            self._holdings[FILES] = holding
            outcome |= _facts_of(holding.report)
        if "error" not in outcome:
            expected = weights.files(self._seed, folder).items()
            wrong = [name for name, data in expected if (self._folder / name).read_bytes() != data]
            outcome["wrong"] = [f"the file {name} is wrong" for name in wrong]
        return outcome
