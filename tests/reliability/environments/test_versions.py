"""The whole journey, at both ends of the versions that pyproject.toml allows."""

import os
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.reliability.environments.hosts import ROOT
from tests.support import cluster, stores

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "requirements-oldest.txt").read_text()))
HEAVY = {"torch", "transformers", "nixl-cu12", "nixl-cu13"}


@pytest.fixture
def oldest():
    """They go in front of the usual environment, which supplies torch."""
    (packages,) = ROOT.glob(".venv-oldest/lib/*/site-packages")
    path = f"{packages}{os.pathsep}{os.environ['PYTHONPATH']}"
    return {"PYTHONPATH": path, "JOURNEY_VERSIONS": " ".join(PINS)}


def test_every_light_dependency_is_pinned_at_its_lowest():
    extras = (line for lines in PROJECT["optional-dependencies"].values() for line in lines)
    lowest = {
        needed.name: Version(bound.version)
        for needed in map(Requirement, [*PROJECT["dependencies"], *extras])
        for bound in needed.specifier
        if bound.operator == ">=" and needed.name not in HEAVY
    }
    assert lowest == {name: Version(pin) for name, pin in PINS.items() if name != "grpcio-tools"}


def test_the_oldest_libraries_with_valkey_and_s3(host, checkpoint, oldest):
    with cluster.run_valkey() as valkey, stores.minio() as minio:
        outcome = host(shares_network=True).journey(
            uris=["org/model", minio.put(checkpoint)],
            flags=["--listen", "127.0.0.1:0", "--store", valkey.url],
            **oldest | minio.env,
        )
        assert valkey.cli("hlen", "weightwire:objects") != "0"
    assert outcome["versions"] == PINS


def test_the_oldest_libraries_with_kubernetes(host, oldest):
    with cluster.run_kubernetes() as kubernetes:
        flags = ["--listen", "127.0.0.1:0", "--store", kubernetes.store_url()]
        host(shares_network=True).journey(flags=flags, **oldest | kubernetes.env)
        assert kubernetes.request("GET", "/apis/weightwire.dev/v1/entries")["items"]


def test_the_newest_python(host):
    outcome = host().journey(python=ROOT / ".venv-newest/bin/python")
    assert tuple(outcome["python"]) > sys.version_info[:2]
