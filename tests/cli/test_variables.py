"""ModelExpress's variables in `doctor` and `serve`."""

import json

import pytest

import weightwire as ww
from tests.support.commands import assert_one_sentence, run, running
from tests.support.machines import eight_by_eight
from tests.support.variables import AS_SETTINGS, USERS
from tests.support.waiting import free_port
from weightwire.aliases.server import check_promises, store_url
from weightwire.cli.doctor.rdma import check_ports
from weightwire.cli.doctor.run import _say_finding
from weightwire.cli.doctor.variables import check_variables
from weightwire.fabric.rdma.nics import ports_for, rdma_ports

SECRET = "a token that must never be shown"
NOT_NEEDED = {
    *("MX_MODEL_REVISION", "MODEL_EXPRESS_NO_SHARED_STORAGE", "MX_LOAD_STRATEGY_CHAIN"),
    *("MX_ARTIFACT_READY_URL", "MX_ARTIFACT_COMPILE_CONFIG_DIGEST", "MX_GENERATOR_SOURCE_ORDER"),
    *("MX_REAPER_SCAN_INTERVAL_SECS", "MX_METRICS_ENABLED"),
}
OTHER_ALIASES = {
    *("MX_METADATA_PORT", "MX_WORKER_GRPC_PORT", "MX_P2P_METADATA", "MX_K8S_SERVICE_PATTERN"),
    *("MODEL_EXPRESS_LOG_LEVEL", "MX_MODEL_URI", "MX_RDMA_NIC_PIN"),
    *(
        "MODEL_EXPRESS_SERVER_HOST",
        "MODEL_EXPRESS_SERVER_PORT",
        "MODEL_EXPRESS_SERVER_METRICS_PORT",
    ),
    *("MX_METADATA_NAMESPACE", "MX_REDIS_HOST", "MX_REDIS_PORT"),
    *(name for name in USERS if "_SECURITY_" in name),
}


@pytest.fixture
def finding(monkeypatch):
    def finding(name, value, **arguments):
        monkeypatch.setenv(name, str(value))
        return next(each for each in check_variables(arguments) if each.check == name)

    monkeypatch.delenv("UCX_NET_DEVICES")
    return finding


@pytest.mark.parametrize("name", USERS)
def test_the_doctor_says_what_comes_of_each(finding, name):
    found = finding(name, USERS[name])
    if name in AS_SETTINGS:
        assert found.status == "ok" and f"stands for `{AS_SETTINGS[name][0]}`" in found.detail
    elif name in OTHER_ALIASES:
        assert found.status == "ok" and found.detail.startswith(f"{USERS[name]!r} stands for")
    elif name in NOT_NEEDED:
        assert found.status == "skip" and found.detail.startswith("Not needed: ")
    elif name == "MX_AUTH_TOKEN_PATH":
        assert found.status == "skip" and "A missing file means no token" in found.detail
    else:
        assert found.status == "warn" and found.fix


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MX_METRICS_ENABLED", "0"),
        ("MX_TRAINER_STAGING_MODE", "IN_PLACE"),
        ("MX_WEIGHT_PAYLOAD_FORMAT", "FULL_TENSOR"),
        ("MODEL_EXPRESS_CACHE_EVICTION_ENABLED", "1"),
        ("MODEL_EXPRESS_LOG_FORMAT", "pretty"),
        ("MX_METADATA_BACKEND", "server"),
        ("MX_RDMA_NIC_PIN", "auto"),
    ],
)
def test_a_value_that_asks_for_nothing_is_no_warning(finding, name, value):
    assert finding(name, value).status == "skip"


def test_the_doctor_names_what_overrides_one(finding, monkeypatch, tmp_path):
    def winner(*given, **arguments):
        found = finding(*given, **arguments)
        assert found.status == "skip"
        return found.detail.removesuffix(" overrides it").rpartition(", but ")[2]

    monkeypatch.setenv("MODEL_EXPRESS_URL", "old:1")
    assert winner("MX_SERVER_ADDRESS", "mx:1") == "MODEL_EXPRESS_URL"
    monkeypatch.setenv("WEIGHTWIRE_SERVER", "ours:1")
    assert winner("MX_SERVER_ADDRESS", "mx:1") == "WEIGHTWIRE_SERVER"
    assert winner("MX_SERVER_ADDRESS", "mx:1", server="flag:1") == "--server"
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    assert winner("MX_RDMA_NIC_PIN", "mlx5_0") == "UCX_NET_DEVICES"
    monkeypatch.setenv("WEIGHTWIRE_TOKEN", SECRET)
    assert winner("MX_AUTH_TOKEN_PATH", tmp_path) == "WEIGHTWIRE_TOKEN"
    assert finding("MX_METADATA_BACKEND", "k8s-service").status == "ok"


@pytest.mark.parametrize(
    "name", ["MX_P2P_SOURCE_SELECTOR", "MODEL_EXPRESS_LOG_LEVEL", "MX_RDMA_NIC_PIN"]
)
def test_an_invalid_one_is_a_warning_and_stays_text(finding, capsys, name):
    _say_finding(found := finding(name, "[red]a\x1b[2J\nb"))
    assert found.status == "warn" and "is ignored: expected" in found.detail
    line, fix = capsys.readouterr().out.splitlines()
    assert r"[red]a\x1b[2J\nb" in line and "Fix: " in fix


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MX_P2P_RUNTIME_METRICS_URL", "http://localhost/hunter2"),
        ("MX_SERVER_ADDRESS", "http://me:hunter2@mx:1"),
        ("MX_MODEL_URI", "az://container/model?sig=hunter2"),
        ("MX_METRICS_PUSHGATEWAY", "hunter2"),
        ("MX_REDIS_URL", "redis://:hunter2@redis"),
        ("MX_API_KEY", "hunter2"),
    ],
)
def test_the_doctor_shows_no_secret(finding, name, value):
    assert "hunter2" not in repr(finding(name, value))


def test_the_command_lists_them_and_its_checks_use_them(tmp_path):
    (file := tmp_path / "token").write_text(SECRET)
    with ww.serve(token=SECRET) as coordinator:
        theirs = {
            "MX_SERVER_ADDRESS": coordinator.address,
            "MX_AUTH_TOKEN_PATH": str(file),
            "MX_TRANSFER_TIMEOUT": "77",
            "MX_POOL_REG": "1",
            "MX_\x1b[2J": "1",
            "MX_EMPTY": "",
        }
        result = run("doctor", "--json", **theirs)
    found = {each["check"]: each for each in json.loads(result.stdout)["findings"]}
    assert [found[name]["status"] for name in list(theirs)[:5]] == ["ok"] * 3 + ["skip"] * 2
    assert "MX_EMPTY" not in found and found["MX_POOL_REG"]["detail"].startswith("Not read: ")
    assert found["token"]["detail"] == "It is accepted"
    assert found["transport tcp"]["status"] == "ok"
    assert SECRET not in result.stdout + result.stderr and "\x1b" not in result.stdout


def test_pinned_nics_are_the_only_ones_used(monkeypatch, tmp_path):
    machine = eight_by_eight(tmp_path)
    paths = machine.sysfs, machine.dev

    def usable():
        return {str(port) for port in ports_for([], *paths)}

    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setenv("MX_RDMA_NIC_PIN", "auto")
    assert len(usable()) == 8
    monkeypatch.setenv("MX_RDMA_NIC_PIN", "mlx5_2:1, mlx5_5,mlx5_5")
    assert usable() == {"mlx5_2:1", "mlx5_5:1"}
    monkeypatch.setenv("MX_RDMA_NIC_PIN", "mlx5_99")
    assert "unset MX_RDMA_NIC_PIN" in check_ports(rdma_ports(*paths)).fix
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_1:1")
    assert usable() == {"mlx5_1:1"}


def test_serve_listens_where_they_say_unless_it_has_the_flag(monkeypatch):
    monkeypatch.setenv("MODEL_EXPRESS_SERVER_PORT", str(port := free_port()))
    with running("serve") as coordinator:
        assert coordinator["address"] == f"127.0.0.1:{port}"
    monkeypatch.setenv("MODEL_EXPRESS_SERVER_HOST", "0.0.0.0")
    assert_one_sentence(run("serve"), "would listen on 0.0.0.0 with no token")
    with running("serve", "--listen", "127.0.0.2:0") as coordinator:
        assert coordinator["address"].startswith("127.0.0.2:")


@pytest.mark.parametrize(
    ("mode", "accounts", "message"),
    [
        ("enforce", "a:b", "token of its own.*WEIGHTWIRE_TOKEN"),
        ("Enforced", "a:b", "MODE='enforced' is invalid"),
        ("enforce", "", "ALLOWED_SERVICE_ACCOUNTS"),
    ],
)
def test_serve_refuses_to_leave_open_what_was_enforced(monkeypatch, mode, accounts, message):
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_MODE", mode)
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_TOKEN_AUDIENCES", "mx")
    monkeypatch.setenv("MODEL_EXPRESS_SECURITY_ALLOWED_SERVICE_ACCOUNTS", accounts)
    with pytest.raises(ww.InvalidInput, match=message):
        ww.serve(insecure=True)


@pytest.mark.parametrize("level", ["", "error"])
def test_serve_warns_of_what_it_does_not_do_at_their_log_level(monkeypatch, tmp_path, level):
    monkeypatch.setenv(name := "MODEL_EXPRESS_CACHE_EVICTION_ENABLED", "0")
    monkeypatch.setenv("MODEL_EXPRESS_LOG_LEVEL", level)
    with open(tmp_path / "log", "w+") as log:
        with running("serve", "--listen", "127.0.0.1:0", stderr=log):
            pass
        log.seek(0)
        assert [line.partition("=")[0] for line in log] == ([] if level else [name])


def test_a_limit_of_our_own_ends_that_warning(monkeypatch, caplog):
    monkeypatch.setenv("MODEL_EXPRESS_CACHE_EVICTION_ENABLED", "0")
    check_promises(has_cache_limit=True)
    assert not caplog.text


def test_their_backend_chooses_the_store_unless_we_have_one(monkeypatch):
    assert store_url() is None
    monkeypatch.setenv("MX_METADATA_BACKEND", "redis")
    with pytest.raises(ww.InvalidInput, match="needs MX_REDIS_HOST"):
        store_url()
    monkeypatch.setenv("MX_REDIS_HOST", "::1")
    assert store_url() == "redis://[::1]:6379"
    monkeypatch.setenv("MX_METADATA_BACKEND", "CRD")
    monkeypatch.setenv("MX_METADATA_NAMESPACE", "models")
    assert store_url() == "kubernetes://models"
    monkeypatch.setenv("WEIGHTWIRE_STORE", "sqlite://")
    assert store_url() is None
