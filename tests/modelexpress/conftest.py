from pathlib import Path

import pytest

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


@pytest.fixture
def stock():
    """Starts `MODULE:CLASS` of `support` in a process that has the unmodified client."""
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

    yield start
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.close()
