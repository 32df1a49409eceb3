"""A coordinator with the ModelExpress services: in this process, or as `weightwire serve`."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from functools import partial

import grpc

from tests.support.commands import COMMAND
from tests.support.waiting import free_port
from weightwire.coordinator.server import Coordinator
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.server import StockServer
from weightwire.protocol.routes import stubs
from weightwire.settings import Settings

ON_THE_SERVER = (services.P2P, services.REFIT, services.MODEL, services.HEALTH, services.API)
ON_THE_SERVER += (services.OVERVIEW,)


class Calls:
    """A bare gRPC client, with no retries: `calls.ListSources(limit=1)`."""

    def __init__(self, address, of=ON_THE_SERVER, headers=(), credentials=None):
        self.address, self.headers = address, headers
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        if credentials is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            self.channel = grpc.secure_channel(address, credentials, options)
        self._stubs = {name: s for each in of for name, s in stubs(self.channel, each).items()}
        self._requests = {
            call.name: call.input_type._concrete_class for each in of for call in each.calls.methods
        }

    def __getattr__(self, name):
        stub, request = self._stubs[name], self._requests[name]
        return lambda **fields: stub(request(**fields), timeout=60, metadata=self.headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


def code_of(call, **fields):
    """The name of the status with which a unary call ends."""
    try:
        call(**fields)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@contextmanager
def embedded(**arguments):
    """Yields a client of it. Keys in SQLite expire by the wall clock, which tests can move."""
    settings = Settings.gather({"origins": "*", "store": "sqlite://:memory:", **arguments})
    with (
        Coordinator("127.0.0.1:0", settings, partial(StockServer, settings)) as coordinator,
        Calls(coordinator.address) as calls,
    ):
        yield calls


class Served:
    """`weightwire serve`, which can be killed and started again on its port."""

    def __init__(self, *flags, **env):
        self.address = f"127.0.0.1:{free_port()}"
        self._command = [*COMMAND, "serve", "--listen", self.address, "--json", *map(str, flags)]
        self._env = os.environ | {"WEIGHTWIRE_ORIGINS": "*"} | env
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, env=self._env)
        with self.process.stdout:
            assert json.loads(self.process.stdout.readline())["address"] == self.address

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None or self.process.poll() is not None:
            return self.kill()
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(20) == 0


def stored(path, now_ms=0):
    """What a store's file holds, read behind the coordinator's back."""
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT key, value FROM entries WHERE expires > ?", [now_ms / 1000])
        return dict(rows)
