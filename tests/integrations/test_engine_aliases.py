"""An engine that is still set up for ModelExpress. `engines` has the real vLLM."""

import sys
from types import SimpleNamespace

import pytest

import weightwire as ww
from weightwire.integrations import vllm
from weightwire.integrations.engine import files
from weightwire.integrations.engine.options import Options


def prepared(model, **options):
    return files.prepare(str(model), None, Options(**options), with_code=False).options


@pytest.mark.parametrize(
    ("file", "is_ours"), [(None, True), ("README.md", True), ("__init__.py", False)]
)
def test_their_load_format_is_ours_only_without_their_package(monkeypatch, tmp_path, file, is_ours):
    if file:
        (tmp_path / "modelexpress").mkdir()
        (tmp_path / "modelexpress" / file).write_text("raise SystemExit('It was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    front = SimpleNamespace(prepare_front=seen.append)
    monkeypatch.setitem(sys.modules, "weightwire.integrations.vllm.front", front)
    arguments = SimpleNamespace(load_format="ModelExpress")
    chosen = vllm._with_files(lambda arguments: arguments.load_format, arguments)
    assert (chosen, seen) == (("weightwire", [arguments]) if is_ours else ("ModelExpress", []))


@pytest.mark.parametrize("uri", ["s3://bucket/model", "/mnt/model"])
def test_their_uri_is_the_checkpoint_unless_the_flags_give_one(monkeypatch, tmp_path, uri):
    monkeypatch.setenv("MX_MODEL_URI", uri)
    assert prepared(tmp_path) == prepared("org/name") == Options(checkpoint=uri)
    assert prepared(tmp_path, checkpoint="/ours").checkpoint == "/ours"
    assert prepared(tmp_path, revision="main").checkpoint == str(tmp_path)
    assert files._with_aliases("gs://other/model", Options()) == Options()


@pytest.mark.parametrize("uri", ["org/name", "1"])
def test_a_uri_that_is_only_a_switch_changes_nothing(monkeypatch, tmp_path, uri):
    monkeypatch.setenv("MX_MODEL_URI", uri)
    monkeypatch.setenv("MX_MODEL_REVISION", "a label")
    assert prepared(tmp_path) == Options(checkpoint=str(tmp_path))


def test_an_engine_that_should_start_at_their_version_runs_no_other(monkeypatch, tmp_path):
    monkeypatch.setenv("MX_REFIT_DESIRED_VERSION_UID", "step-7")
    with pytest.raises(ww.InvalidInput, match=r"MX_REFIT_DESIRED_VERSION_UID .* unset it"):
        prepared(tmp_path)
    assert files.prepare(str(tmp_path), None, Options("m", "v"), with_code=False).options.version
