"""The commands, with the `tls_*` settings in their environment."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightwire as ww
from tests.support import layouts
from tests.support.certificates import NAME, Authority, as_variables
from tests.support.commands import assert_one_sentence, run
from tests.support.waiting import free_port
from weightwire.addresses import Address
from weightwire.cli import admin
from weightwire.cli.doctor.network import check_network
from weightwire.cli.pair import link, meeting
from weightwire.settings import Settings


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


def test_status_and_drain(ca, connect, monkeypatch):
    settings = ca.settings(NAME, mutual=True) | {"tls_name": NAME}
    with ww.serve(**settings) as coordinator:
        address = coordinator.address
        holder = connect(address, name="the-holder", **settings)
        holder.publish("m", "1", {"w": layouts.noise((9,))})
        assert_one_sentence(run("status", "--server", address), "it requires TLS")
        status = run("status", "--json", "--server", address, **as_variables(settings))
        assert "the-holder" in json.dumps(json.loads(status.stdout))
        for name, value in as_variables(settings).items():
            monkeypatch.setenv(name, value)
        admin.drain_holder(address, "the-holder", None)
        assert holder.versions("m")[0].holders == 0


def test_doctor_tries_the_certificate_as_a_reader_would(ca):
    def findings(**settings):
        found = check_network(Settings.gather({"server": coordinator.address, **settings}))
        return {each.check: f"{each.status}: {each.detail}" for each in found}

    with ww.serve(**ca.settings()) as coordinator:
        good = findings(**ca.settings())
        assert good["coordinator"].endswith("answers over TLS")
        assert good["address"].startswith("ok")
        assert "is not for the name" in findings(**ca.settings("elsewhere.test"))["tls"]
        assert findings(tls_ca=ca.path)["tls"].startswith("warn")
        assert findings(tls_ca=__file__)["tls"].startswith("fail")
        assert "it requires TLS" in findings()["coordinator"]


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_two_commands_meet_only_if_they_agree_on_tls(ca, monkeypatch, is_encrypted):
    monkeypatch.setattr(meeting, "_REDIAL_SECONDS", 0.01)
    monkeypatch.setattr(link, "_PARTING_SECONDS", 0.01)
    wrong, right = (Settings.gather({"timeout": 20, **tls}) for tls in ({}, ca.settings()))
    wrong, right = (wrong, right) if is_encrypted else (right, wrong)
    address = Address("127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(meeting.wait_for_leader, address, "bench", right)
        with pytest.raises(link.PairError, match=r"it (requires|does not use) TLS"):
            meeting.reach_follower(address, "bench", wrong)
        with meeting.reach_follower(address, "bench", right) as ours, waiting.result() as theirs:
            ours.send("one")
            ours.send("two")
            assert [theirs.receive(20), theirs.receive(20)] == [["one"], ["two"]]
