"""ModelExpress's variables as settings, and the token's file."""

import os

import pytest

import weightwire as ww
from tests.support.variables import AS_SETTINGS, USERS
from weightwire.aliases import ROW_OF, ROWS, peer_defaults
from weightwire.settings import COMPILE_CACHES, Settings

SECRET = "hunter2"


@pytest.fixture
def setenv(monkeypatch):
    def setenv(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return setenv


def test_every_variable_has_one_row_with_an_equivalent_or_a_reason():
    assert sorted(name for row in ROWS for name in row.names) == sorted(USERS)
    assert all(row.equivalent or row.note for row in ROWS)
    assert {name for name, row in ROW_OF.items() if row.setting} == {
        *AS_SETTINGS,
        "MX_AUTH_TOKEN_PATH",
    }


@pytest.mark.parametrize("name", AS_SETTINGS)
def test_an_argument_beats_our_variable_which_beats_the_alias(setenv, caplog, name):
    setting, expected, ours, _ = AS_SETTINGS[name]
    default, as_ours = Settings.gather({}), Settings.gather({setting: ours})
    setenv(**{name: f" {USERS[name]}\n"})
    assert vars(Settings.gather({})) == vars(default) | {setting: expected}
    assert default != Settings.gather({}) != as_ours
    assert Settings.gather({setting: ours}) == as_ours
    setenv(**{f"WEIGHTWIRE_{setting.upper()}": ours})
    assert Settings.gather({}) == as_ours
    assert not caplog.text


@pytest.mark.parametrize("name", [name for name in AS_SETTINGS if AS_SETTINGS[name][3]])
def test_an_invalid_alias_warns_under_its_own_name_and_keeps_the_default(setenv, caplog, name):
    default = Settings.gather({})
    setenv(**{name: AS_SETTINGS[name][3]})
    assert Settings.gather({}) == default
    (warning,) = caplog.messages
    assert warning.startswith(f"Ignoring {name}=") and "expected" in warning


def test_the_others_change_no_setting_and_nor_does_an_empty_value(setenv, caplog):
    default = Settings.gather({})
    setenv(**USERS | dict.fromkeys(AS_SETTINGS, " "))
    assert Settings.gather({}) == default
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("mx:8001", "mx:8001"),
        ("HTTP://mx.default.svc:8001/", "mx.default.svc:8001"),
        ("http://[::1]:1", "[::1]:1"),
        ("dns:///mx:2", "mx:2"),
    ],
)
def test_the_forms_of_a_servers_address(setenv, text, address):
    setenv(MX_SERVER_ADDRESS=text)
    assert str(Settings.gather({}).server) == address


def test_the_first_valid_one_of_several_wins(setenv, caplog):
    setenv(MODEL_EXPRESS_URL="old:1", MX_SERVER_ADDRESS="new:2")
    setenv(MX_TRANSFER_TIMEOUT=7, MX_RESHARD_HANDSHAKE_TIMEOUT_S=8)
    assert (str(Settings.gather({}).server), Settings.gather({}).timeout) == ("old:1", 7)
    setenv(WEIGHTWIRE_SERVER="tcp://ours:3", MODEL_EXPRESS_URL="old")
    assert str(Settings.gather({}).server) == "new:2"
    assert "WEIGHTWIRE_SERVER" in caplog.text and "MODEL_EXPRESS_URL" in caplog.text


@pytest.mark.parametrize(("text", "caches"), [("0", ()), ("true", COMPILE_CACHES)])
def test_artifacts_stay_opt_in(setenv, text, caches):
    setenv(MX_ARTIFACT_TRANSFER=text)
    assert Settings.gather({}).compile_caches == caches


@pytest.mark.parametrize("name", ["MX_P2P_RUNTIME_METRICS_URL", "MX_SERVER_ADDRESS"])
def test_a_password_is_not_shown(setenv, caplog, name):
    setenv(**{name: f"ftp://me:{SECRET}@a:1"})
    Settings.gather({})
    assert f"{name}=<hidden>" in caplog.text and SECRET not in caplog.text


def test_a_client_finds_the_coordinator_through_an_alias(setenv):
    with ww.serve() as coordinator:
        setenv(MX_SERVER_ADDRESS=f"http://{coordinator.address}")
        with ww.connect(timeout=10) as client:
            assert client.versions("nothing") == []


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\r\n"])
@pytest.mark.parametrize("name", ["MX_AUTH_TOKEN_PATH", "WEIGHTWIRE_TOKEN_FILE"])
def test_a_token_from_a_file(setenv, tmp_path, name, form):
    (file := tmp_path / "token").write_bytes(form.format(SECRET).encode())
    assert Settings.gather({"token_file": file}).token == SECRET
    setenv(**{name: file})
    assert Settings.gather({}).token == SECRET
    assert SECRET not in repr(Settings.gather({}))


def test_the_token_beats_our_file_which_beats_theirs(setenv, tmp_path):
    for whose in ("ours", "theirs"):
        (tmp_path / whose).write_text(whose)
    setenv(MX_AUTH_TOKEN_PATH=tmp_path / "theirs", WEIGHTWIRE_TOKEN_FILE=tmp_path / "ours")
    assert Settings.gather({}).token == "ours"
    setenv(WEIGHTWIRE_TOKEN="itself")
    assert Settings.gather({"token_file": tmp_path / "missing"}).token == "itself"


def test_their_missing_file_quietly_means_no_token_and_so_only_loopback(setenv, caplog, tmp_path):
    setenv(MX_AUTH_TOKEN_PATH=tmp_path / "missing")
    with pytest.raises(ww.InvalidInput, match="with no token"):
        Settings.gather({}).require_protection("It", "10.0.0.1")
    assert not caplog.text


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "regular file"),
        (os.mkfifo, "regular file"),
        (lambda path: path.write_text("\n"), "expected a token"),
        (lambda path: path.write_bytes(SECRET.encode("utf-16")), "UTF-8"),
        (lambda path: path.write_text(SECRET * 10_000), "8 KiB"),
    ],
)
def test_a_file_that_holds_no_token(setenv, caplog, tmp_path, make, why):
    make(file := tmp_path / "token")
    with pytest.raises(ww.InvalidInput, match=f"token_file=.*{why}"):
        Settings.gather({"token_file": file})
    setenv(WEIGHTWIRE_TOKEN_FILE=file, MX_AUTH_TOKEN_PATH=file)
    assert (Settings.gather({}).token, Settings.gather({}).token_file) == ("", "")
    assert "WEIGHTWIRE_TOKEN_FILE" in caplog.text and SECRET not in caplog.text
    assert ("MX_AUTH_TOKEN_PATH" in caplog.text) == file.exists()


def test_the_defaults_for_stock_peers(setenv):
    assert peer_defaults() == (None, None, False, None)
    setenv(MX_WORKER_GRPC_PORT=7000, MX_METADATA_PORT=0, MX_P2P_METADATA=0)
    setenv(MX_METADATA_BACKEND="redis", MX_K8S_SERVICE_PATTERN="")
    assert peer_defaults() == (7000, 0, True, None)
    setenv(MX_METADATA_BACKEND="k8s-service", MX_P2P_METADATA=1)
    assert peer_defaults()[2:] == (False, "mx-sources")
    setenv(MX_K8S_SERVICE_PATTERN="rank-{rank}:7000")
    assert peer_defaults().service == "rank-{rank}:7000"


@pytest.mark.parametrize("text", ["tcp://10.0.0.1:5555", "70000", "-1", "²"])
@pytest.mark.parametrize("name", ["MX_WORKER_GRPC_PORT", "MX_METADATA_PORT", "MX_P2P_METADATA"])
def test_an_invalid_default_for_stock_peers_warns(setenv, caplog, name, text):
    setenv(**{name: text})
    assert peer_defaults() == (None, None, False, None)
    assert f"Ignoring {name}=" in caplog.text
