"""Bugs that each run must find, or its silence about the real code would mean nothing."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.reliability.fuzz import guards
from tests.reliability.fuzz.base import TARGETS, Target
from weightwire.integrations.compile_caches import pack
from weightwire.layout import patch_codec
from weightwire.layout.manifest import Manifest
from weightwire.memory.landing import Landing
from weightwire.transfer.reading import peer_source


class Bug(NamedTuple):
    target: str
    plant: Callable[[], None]
    sign: str  # In the report of the fault.

    def __call__(self) -> Target:
        made = TARGETS[self.target]()
        self.plant()
        return made


def _unchecked_manifest():
    Manifest.validate = lambda manifest: None


def _patch_beyond_its_run():
    unpack = patch_codec._unpack
    patch_codec._unpack = lambda parts, word, lengths, bases: unpack(
        parts, word, lengths * 2, bases
    )


def _unchecked_bytes():
    expected, digests_in, finish = [], peer_source._digests_in, Landing.finish
    peer_source._digests_in = lambda *given: expected.append(digests_in(*given)) or expected[-1]
    Landing.finish = lambda landing: (finish(landing), expected[-1])[1]


def _unsafe_names():
    pack.require_safe = lambda names, where: None
    read = pack.read_index
    pack.read_index = lambda folder: {f"../../../../../{n}": at for n, at in read(folder).items()}


def _once_in_a_manifest(waste):
    def plant():
        decode, pending = Manifest.decode, [waste]
        Manifest.decode = lambda data: (pending and pending.pop()(), decode(data))[1]

    return plant


def _spin():
    guards.MAX_CPU_SECONDS, end = 0.1, time.process_time() + 0.2
    while time.process_time() < end:
        pass


BUGS = {
    "unchecked_manifest": Bug("manifest", _unchecked_manifest, "IndexError"),
    "patch_beyond_its_run": Bug("patch_planes", _patch_beyond_its_run, "AssertionError"),
    "unchecked_bytes": Bug("reader", _unchecked_bytes, "torch.equal"),
    "unsafe_names": Bug("compile_cache_pack", _unsafe_names, "outside its folder"),
    "too_much_memory": Bug("manifest", _once_in_a_manifest(lambda: np.ones(5 << 23)), "MiB"),
    "too_much_time": Bug("manifest", _once_in_a_manifest(_spin), "took over 0.1 s"),
}
