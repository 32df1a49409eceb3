"""The link between two `bench` or `doctor` commands, with a toy role in place of theirs."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release.recorded.common import TOKEN, as_text
from tests.release.recorded.sockets import tapped
from tests.support.toy_role import TOY
from tests.support.waiting import free_port
from weightwire.addresses import Address
from weightwire.cli.pair import follower
from weightwire.cli.pair.rig import EndFailed, leading
from weightwire.settings import Settings

RESULTS = {"rate": 1}


def lead(address):
    with leading(address, "bench", "cpu", _settings()) as rig:
        toy = rig.start_there(TOY)
        assert toy.call("count") == 1
        with pytest.raises(EndFailed, match="no luck"):
            toy.call("fail", "no luck")
        rig.note("Nearly done.")
        rig.finish(RESULTS)


def follow(address):
    return follower.follow(address, "bench", [TOY], "cpu", _settings())


def record(path):
    address = Address("127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool, tapped() as conversations:
        following = pool.submit(follow, address)
        lead(address)
        assert following.result() == RESULTS
        time.sleep(0.5)  # For the last words to pass the tap.
    path.write_text(as_text(conversations[-1]))


def _settings():
    return Settings.gather({"token": TOKEN, "timeout": 30})
