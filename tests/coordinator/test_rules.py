"""The file of rules, and files that rotate."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import weightwire as ww
from tests.support.rules import ADMIN, RIGHTS, look_often, replace, write_rules
from tests.support.waiting import eventually
from weightwire.protocol.names import matches_any

TEXT = st.text("ab*?[]/\n.!", max_size=6)


def admits(coordinator, model="policy", **ours):
    with ww.connect(coordinator.address, **ours) as client:
        return is_admitted(client, model)


def is_admitted(client, model="policy"):
    try:
        return client.versions(model) == []
    except ww.Unauthorized:
        return False


@given(TEXT, TEXT)
@settings(derandomize=True, max_examples=300)
def test_only_a_star_is_special(name, pattern):
    expected = re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL)
    assert matches_any(name, [pattern]) == bool(expected)
    assert matches_any(name, [name])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[rule]]", "no key 'rule', only .*rules"),
        ("[rules]", r"\[\[rules\]\]"),
        ("[[rules]\n", "line 1"),
        ("[[rules]]\nread = ['a']", "rule 1, say whom"),
        ("[[rules]]\ntoken_file = 'worker'", "rule 1, give patterns"),
        ("[[rules]]\ntoken_file = 'worker'\nraed = ['a']", "no key 'raed'"),
        ("[[rules]]\ntoken_file = 'worker'\nread = [1]", "list of strings"),
        ("[[rules]]\nservice_accounts = ['a/b']\nread = ['a']", "NAMESPACE:NAME"),
        ("[[rules]]\nservice_accounts = ['a:b']\nread = ['a']", "need `audiences`"),
        ("grant_seconds = nan", "from 1 to"),
    ],
)
def test_a_mistake_in_the_rules_stops_the_start(tmp_path, text, message):
    ours = write_rules(tmp_path)
    ours["access"].write_text(text)
    with pytest.raises(ww.InvalidInput, match=f"rules.toml.*{message}"):
        ww.serve(**ours)


def test_rules_that_cannot_be_read_never_leave_it_open(tmp_path, monkeypatch):
    with pytest.raises(ww.InvalidInput, match="token of its own"):
        ww.serve(access=write_rules(tmp_path)["access"])
    monkeypatch.setenv("WEIGHTWIRE_ACCESS", str(tmp_path / "absent"))
    with pytest.raises(ww.InvalidInput, match="No such file"):
        ww.serve(token=ADMIN)


def test_files_as_windows_saves_them(tmp_path):
    ours = write_rules(tmp_path)
    for path in (ours["access"], tmp_path / "worker"):
        path.write_bytes(("\ufeff" + path.read_text() + "\n").replace("\n", "\r\n").encode())
    with ww.serve(**ours) as coordinator:
        assert admits(coordinator, token="worker")


def test_rules_and_their_tokens_change_without_a_restart(tmp_path, monkeypatch, caplog):
    look_often(monkeypatch)
    with ww.serve(**write_rules(tmp_path)) as coordinator:
        assert not admits(coordinator, "new", token="worker")
        write_rules(tmp_path, RIGHTS | {"worker": {"read": "new"}})
        eventually(lambda: admits(coordinator, "new", token="worker"))
        assert not admits(coordinator, token="worker")

        replace(tmp_path / "rules.toml", "half a [")
        eventually(lambda: admits(coordinator, "new", token="worker") and "stands" in caplog.text)

        replace(tmp_path / "worker", "rotated")
        eventually(lambda: admits(coordinator, "new", token="rotated"))
        assert not admits(coordinator, "new", token="worker")
        (tmp_path / "worker").unlink()
        eventually(lambda: not admits(coordinator, "new", token="rotated"))
        assert admits(coordinator, token="trainer")


@pytest.mark.parametrize("revoke", [Path.unlink, lambda path: path.write_text("")])
def test_a_revoked_token_stops_neither_other_changes_nor_a_restart(
    tmp_path, monkeypatch, caplog, revoke
):
    look_often(monkeypatch)
    rules = (ours := write_rules(tmp_path))["access"]
    with ww.serve(**ours) as coordinator:
        revoke(tmp_path / "neighbour")
        replace(rules, rules.read_text().replace('read = ["policy*"]', 'read = ["new"]'))
        eventually(lambda: not admits(coordinator, token="worker"))
    caplog.clear()
    with ww.serve(**ours) as coordinator:
        assert re.search("neighbour' cannot be used.*admits nobody", caplog.text)
        assert not admits(coordinator, "other", token="neighbour")
        replace(tmp_path / "neighbour", "back")
        eventually(lambda: admits(coordinator, "other", token="back"))


def test_a_comment_in_a_token_file_is_no_token(tmp_path):
    (file := tmp_path / "token").write_text("\ufeff# new\r\none \r\n\ufefftwo\n  #\n")
    with ww.serve(token_file=file) as coordinator:
        tried = ("one", "two", "# new", "#")
        assert [token for token in tried if admits(coordinator, token=token)] == ["one", "two"]


def test_a_token_file_that_is_emptied_does_not_open_the_door(tmp_path, monkeypatch, caplog):
    look_often(monkeypatch)
    (file := tmp_path / "token").write_text("old")
    with ww.serve(token_file=file) as coordinator:
        file.write_text("")
        eventually(lambda: admits(coordinator, token="old") and "cannot be used" in caplog.text)
        assert not admits(coordinator)
