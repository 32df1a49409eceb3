"""The whole journey, on hosts that lack what a developer's machine has."""

import json

from tests.reliability.environments.hosts import NOBODY, as_nobody, showing_python
from tests.support.commands import assert_one_sentence

EVERY_TRANSPORT = {"JOURNEY_TRANSPORTS": "auto,tcp,nixl"}


def test_a_user_that_is_not_root(host, tmp_path):
    here = host(*showing_python(tmp_path))
    assert here.journey(under=as_nobody(), **EVERY_TRANSPORT)["uid"] == NOBODY


def test_a_home_that_is_read_only(host, work):
    here = host(f"mount -t tmpfs -o ro none {work}/home")
    here.journey()
    nowhere = {"WEIGHTWIRE_PEERS": "127.0.0.1:9"}
    assert_one_sentence(here.command("pull", "org/model", **nowhere), "cannot write.*HF_HUB_CACHE")
    assert_one_sentence(here.command("seed", "org/model", **nowhere), "WEIGHTWIRE_CACHE_DIR")


def test_no_dev_shm(host, tmp_path):
    steps = [
        f"touch {tmp_path}/{device}; mount --bind /dev/{device} {tmp_path}/{device}"
        for device in ("null", "zero", "random", "urandom")
    ]
    here = host(*steps, f"mount --rbind {tmp_path} /dev", "test ! -e /dev/shm")
    assert here.journey(**EVERY_TRANSPORT)["ways"]["nixl"] == ["nixl"]


def test_64_descriptors_for_300_files(host, checkpoint):
    for number in range(300):
        (checkpoint / f"{number}.txt").write_text(str(number))
    host().journey(under=["prlimit", "--nofile=64"])


def test_only_ipv6_and_every_default(host, tmp_path):
    (names := tmp_path / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    here = host("ip addr del 127.0.0.1/8 dev lo", f"mount --bind {names} /etc/hosts", ip="::1")
    here.journey()
    embedded = "import weightwire as ww; print(ww.connect(ww.serve().address).versions('m'))"
    assert here.run("-c", embedded).stdout == "[]\n"
    doctor = here.command("doctor", "--json")
    assert json.loads(doctor.stdout)["ok"], doctor.stdout


def test_a_proxy_carries_the_hub_and_nothing_else(host):
    here = host()
    names = [f"{scheme}_proxy" for scheme in ("http", "https", "all", "grpc")]
    variables = dict.fromkeys([*names, *map(str.upper, names)], here.urls["proxy"])
    here.journey(**variables, no_proxy="", NO_PROXY="")
    assert here.places_asked_of_the_proxy() == sorted([here.urls["hub"], here.urls["cdn"]])
