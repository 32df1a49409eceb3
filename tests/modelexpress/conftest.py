from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.modelexpress.support.clock import Clock
from tests.modelexpress.support.servers import embedded
from tests.support.waiting import free_port
from weightwire.cli.worker import Worker

STOCK_PYTHON = Path(__file__).parents[2] / ".venv-modelexpress/bin/python"
STOCK_ENVIRONMENT = {
    "MX_WORKER_HOST": "127.0.0.1",  # Or it would look for a route to a public address.
    "MX_HEARTBEAT_INTERVAL_SECS": "1",
    "MX_AUTH_TOKEN_PATH": "/nonexistent",
    "MX_REFIT_DELTA_WORKERS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_LOG_LEVEL": "error",
    "NIXL_LOG_LEVEL": "ERROR",
    "NO_GCE_CHECK": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}


@contextmanager
def stock_processes():
    assert STOCK_PYTHON.exists(), "the stock client is not installed: run `make test-modelexpress`"
    workers = []

    def start(target, *, env=None, **arguments):
        ports = {"MX_METADATA_PORT": str(free_port()), "MX_WORKER_GRPC_PORT": str(free_port())}
        workers.append(
            Worker(
                f"tests.modelexpress.support.{target}",
                python=str(STOCK_PYTHON),
                env=STOCK_ENVIRONMENT | ports | (env or {}),
                arguments=arguments,
            )
        )
        return workers[-1]

    try:
        yield start
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.close()


@pytest.fixture
def stock():
    """Starts `MODULE:CLASS` of `support` in a process that has the unmodified client."""
    with stock_processes() as start:
        yield start


@pytest.fixture(scope="session")
def _resting(tmp_path_factory):
    # The client looks at this variable only once, so all have the token that one test asks for.
    (token := tmp_path_factory.mktemp("stock") / "token").write_text("sesame\n")
    with stock_processes() as start:
        yield [], partial(start, env={"MX_AUTH_TOKEN_PATH": str(token)})


@pytest.fixture
def stock_peers(_resting):
    """`count` of `stock_peers.Stock`, pointed at a server. Those that live on are used again."""
    (resting, start), taken = _resting, []

    def take(server, count=1, **variables):
        new = [resting.pop() if resting else start("stock_peers:Stock") for _ in range(count)]
        taken.extend(new)
        for peer in new:
            peer.call("use", server, **variables)
        return new

    yield take
    for peer in taken:
        if peer.process.poll() is None:
            peer.call("use", None)  # An idle NIXL agent of theirs spins a whole core.
            resting.append(peer)


@pytest.fixture
def calls():
    """A client of a coordinator of its own."""
    with embedded() as client:
        yield client


@pytest.fixture
def server(calls):
    return calls.address


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)
