"""Every engine ends with the test or the module that started it, and a failure shows its log."""

import shlex

import pytest

from tests.engines.support import servers


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    servers.require_loopback_only()


def _killing_new_servers():
    before = len(servers.started)
    yield
    while len(servers.started) > before:
        servers.started.pop().kill()


# A module's fixtures are set up before a test's, so their engines outlive the test.
_servers_of_module = pytest.fixture(_killing_new_servers, scope="module", autouse=True)
_servers_of_test = pytest.fixture(_killing_new_servers, autouse=True)


@pytest.fixture(scope="module", params=servers.ENGINES)
def kind(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for server in servers.started:
            text = f"{shlex.join(server.command)}\n{server.log}"
            report.sections.append((f"{server.kind} at {server.url}", text))
    return report
