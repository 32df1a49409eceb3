"""A newcomer's mistakes that belong to no one module. Each error names the way out."""

import copy
import pickle
import subprocess

import pytest
import torch

import weightwire as ww
from tests.support.commands import COMMAND, assert_one_sentence, run
from weightwire.integrations.compile_caches import CompileCaches
from weightwire.settings import Settings


def test_a_misspelt_variable_warns_and_those_of_kubernetes_do_not(monkeypatch, caplog):
    for name in ("SEVER", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_8001_TCP"):
        monkeypatch.setenv(f"WEIGHTWIRE_{name}", "a-secret")
    Settings.gather({})
    assert caplog.messages == ["Ignoring 'WEIGHTWIRE_SEVER': did you mean WEIGHTWIRE_SERVER?"]


@pytest.mark.parametrize("send", [pickle.dumps, copy.deepcopy])
def test_a_client_or_a_holding_that_is_sent_to_another_process(connect, model, send):
    holding = (client := connect()).publish(model, "1", {"w": torch.ones(1)})
    with pytest.raises(ww.InvalidInput, match=r"call connect\(\) in each process"):
        send(client)
    with pytest.raises(ww.InvalidInput, match="its `model` and `version`"):
        send(holding)


def test_an_address_in_place_of_a_client(server):
    with pytest.raises(ww.InvalidInput, match=r"Client from connect\(\), not str"):
        CompileCaches(server, "model")


def test_the_pages_port_in_place_of_the_coordinators(connect):
    with (
        ww.serve(http="127.0.0.1:0") as coordinator,
        pytest.raises(ww.Unavailable, match=r"a web server answers.*`--listen`"),
    ):
        connect(coordinator.http_address, timeout=1).versions("model")


def test_a_mistyped_folder_with_no_hub_to_ask(connect):
    with pytest.raises(ww.Unavailable, match=r"no folder 'chekpoints/7'\. The Hub model"):
        connect().load("chekpoints/7")


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("ulimit -n 8", "Too many open files.*`ulimit -n`"),
        ("mkdir gone; cd gone; rmdir ../gone", "working folder has been removed"),
    ],
)
def test_a_command_in_a_shell_that_cannot_work(server, tmp_path, trouble, message):
    (tmp_path / "file").write_text("bytes")
    pull = [*COMMAND, "pull", tmp_path / "file", "--to", "there", "--server", server]
    shell = ["sh", "-c", f'{trouble}; exec "$@"', "sh", *pull]
    result = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert_one_sentence(result, message)


def test_a_benchmark_that_is_larger_than_the_memory():
    assert_one_sentence(run("bench", "--size", "900TB"), "does not fit twice.*a smaller one")
