"""The archive in each object store. `tests/storage/archive` has its rules, in a folder."""

import pytest
from safetensors.torch import load_file

import weightwire as ww
from tests.conftest import NOBODY
from tests.support.archives import command, history, names, save, save_all
from tests.support.layouts import assert_same_bytes
from tests.support.steps import assert_exact, assert_was_delta, cut, weights

MODEL = "Org/a model.v2"


def test_a_whole_life(store, connect, tmp_path):
    uri, steps = store.fresh_uri(), [*history(weights(), 3), weights(5)]
    *trainers, reader, rival = (connect(NOBODY, archive=uri) for _ in range(4))
    late = rival.publish(MODEL, "0", steps[1])
    save_all(trainers, MODEL, steps[:3])
    with pytest.raises(ww.Conflict):
        late.save()
    assert reader.wait(MODEL) == "2"
    into = cut(steps[3], 1, 2, 1)
    reader.pull(MODEL, "0", into)
    assert_was_delta(reader.pull(MODEL, "2", into).report, 0.04)
    assert_exact(into, steps[2])
    command(uri, "export", MODEL, "2", "--to", tmp_path)
    assert_same_bytes(load_file(tmp_path / "model.safetensors"), steps[2])
    save(trainers, MODEL, 3, steps[3])
    pruned = command(uri, "prune", "--keep", 1)
    assert pruned["freed_bytes"] == sum(each["stored_bytes"] for each in pruned["removed"]) > 0
    assert names(reader, MODEL) == ["3"]
    assert command(uri, "verify")["faults"] == []


def test_a_wrong_credential_is_a_quick_error(minio, use, connect):
    uri = use(minio, AWS_SECRET_ACCESS_KEY="wrong").fresh_uri()
    with pytest.raises(ww.Unauthorized):
        connect(archive=uri, timeout=100).wait("m")
