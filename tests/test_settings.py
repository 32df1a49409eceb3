import pytest

import weightwire as ww
from weightwire.addresses import parse_address
from weightwire.settings import Settings


def test_arguments_beat_variables_which_beat_defaults(monkeypatch):
    monkeypatch.setenv("WEIGHTWIRE_TIMEOUT", " 7 ")
    monkeypatch.setenv("WEIGHTWIRE_BUFFER_BYTES", "1.5 GiB")
    monkeypatch.setenv("WEIGHTWIRE_TRANSPORT", "")
    settings = Settings.gather({"timeout": 9, "buffer_bytes": None})
    assert (settings.timeout, settings.buffer_bytes, settings.transport) == (9, 3 << 29, "auto")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("timeout", value) for value in (0, -1, "nan", "inf", "soon", True)),
        ("port", "tcp://10.0.0.1:8001"),
        ("port", "9001-9000"),
        ("port", 70000),
        ("server", "localhost"),
        ("server", "http://localhost:8001"),
        ("host", "a b"),
        ("transport", "rdma"),
        ("buffer_bytes", 1000),
        ("insecure", "maybe"),
        ("name", "two\nlines"),
    ],
)
def test_a_bad_argument_is_an_error_and_a_bad_variable_a_warning(monkeypatch, caplog, name, value):
    with pytest.raises(ww.InvalidInput, match=f"setting {name}=.*expected"):
        ww.connect(**{name: value})
    default = Settings.gather({})
    monkeypatch.setenv(f"WEIGHTWIRE_{name.upper()}", str(value))
    assert Settings.gather({}) == default
    assert f"WEIGHTWIRE_{name.upper()}" in caplog.text


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(ww.InvalidInput, match="did you mean 'timeout'"):
        ww.connect(timout=1)


def test_a_bad_token_is_not_shown():
    with pytest.raises(ww.InvalidInput, match="<hidden>"):
        ww.connect(token=b"secret")


@pytest.mark.parametrize("text", ["[fe80::1]:80", "fe80::1:80", " fe80::1:80\n"])
def test_ipv6_may_be_bracketed_or_not(text):
    assert str(parse_address(text)) == "[fe80::1]:80"
