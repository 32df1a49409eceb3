import os
import signal
import sys
import tempfile
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
THE_USERS = ("WEIGHTWIRE_", "MX_", "MODEL_EXPRESS_")
THE_USERS += ("AWS_", "GOOGLE_", "GCE_", "AZURE_", "IDENTITY_", "STORAGE_EMULATOR_")
NOBODY = "127.0.0.1:9"

# Before anything is imported: no test may reach beyond loopback, or see the user's settings.
for variable in [name for name in os.environ if name.startswith(THE_USERS)]:
    del os.environ[variable]
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    # With no credential, each cloud's library would ask its metadata address for one.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://{NOBODY}",
    GCE_METADATA_HOST=NOBODY,
    GCE_METADATA_IP=NOBODY,
    GOOGLE_BASE_URL=f"http://{NOBODY}",
    AZURE_MSI_ENDPOINT=f"http://{NOBODY}",
    AZURE_STORAGE_ENDPOINT=f"http://{NOBODY}",
    UCX_NET_DEVICES="lo",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    ),
)

# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

import weightwire as ww  # noqa: E402
from tests.support.forks import ForkedWorker  # noqa: E402
from tests.support.hub import Hub  # noqa: E402
from weightwire.cli.worker import Worker  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail unless hardware is the reason")
    parser.addoption("--over", metavar="TRANSPORT", help="run the cases that use `auto` over this")


def pytest_configure(config):
    if (transport := config.getoption("--over")) == "tls":
        from tests.support.certificates import Authority, as_variables  # Not in every environment.

        config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        os.environ.update(as_variables(Authority(Path(folder.name)).settings(mutual=True)))
        os.environ["WEIGHTWIRE_TRANSPORT"] = "tcp"
    elif transport:
        os.environ["WEIGHTWIRE_TRANSPORT"] = transport


def pytest_collection_modifyitems(config, items):
    """`--over` leaves out the cases that have already run on every transport, or name their own.

    `--over tls` keeps their cases for `tcp`.
    """

    def is_kept(item):
        if "transport" in item.fixturenames:
            return over == "tls" and item.callspec.params["transport"] == "tcp"
        return not item.get_closest_marker("own_transport")

    if over := config.getoption("--over"):
        items[:] = filter(is_kept, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (
        report.skipped
        and item.config.getoption("--no-skips")
        and not item.get_closest_marker("gpu")
    ):
        report.outcome = "failed"
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def server():
    with ww.serve() as coordinator:
        yield coordinator.address


@pytest.fixture
def model():
    """A name that no other test uses on the shared coordinator."""
    return f"model-{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["tcp", "local", "nixl"])
def transport(request):
    return request.param


@pytest.fixture
def connect(server):
    with ExitStack() as clients:
        yield lambda address=server, **settings: clients.enter_context(
            ww.connect(address, **{"timeout": 20, **settings})
        )


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.stop()


@pytest.fixture
def spawn_many():
    """Start a `tests.support.peer.Peer` for each set of settings, each in a process of its own."""
    workers = []

    def start(server, each, python=sys.executable, env=None):
        is_usual = python == sys.executable and env is None
        kind = ForkedWorker if is_usual else partial(Worker, python=python, env=env)
        workers.extend(started := [kind("tests.support.peer:Peer") for _ in each])
        for worker, settings in zip(started, each, strict=True):
            worker.begin("connect", server, **settings)
        for worker in started:
            worker.result()
        return started

    yield start
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.close()


@pytest.fixture
def spawn(spawn_many):
    def start(server, *, python=sys.executable, env=None, **settings):
        return spawn_many(server, [settings], python=python, env=env)[0]

    return start
