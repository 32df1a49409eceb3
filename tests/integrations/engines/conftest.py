"""Every engine ends with the test or the module that started it, and a failure shows its log."""

import shlex

import pytest

import weightwire as ww

pytest.register_assert_rewrite("tests.integrations.engines.support")

from tests.integrations.engines.support import servers  # noqa: E402
from tests.integrations.engines.support.sites import Site  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "only(kind): a case that the other engine does not have")


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        only = item.get_closest_marker("only")
        return only is None or item.callspec.params["kind"] in only.args

    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    servers.require_loopback_only()


def _killing_new_servers(value=None):
    before = len(servers.started)
    yield value
    while len(servers.started) > before:
        servers.started.pop().kill()


@pytest.fixture(scope="module", params=servers.ENGINES)
def kind(request):
    yield from _killing_new_servers(request.param)


@pytest.fixture(autouse=True)
def _servers_of_test():
    """A module's fixtures are set up before a test's, so their engines outlive the test."""
    yield from _killing_new_servers()


@pytest.fixture(scope="module")
def site(kind, tmp_path_factory):
    with ww.serve() as coordinator, ww.connect(coordinator.address, name="trainer") as client:
        yield Site(kind, coordinator.address, client, tmp_path_factory.mktemp(kind))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for server in servers.started:
            text = f"{shlex.join(server.command)}\n{server.log}"
            report.sections.append((f"{server.kind} at {server.url}", text))
    return report
