import errno
import random
import socket
import time
from contextlib import closing

import pytest

from tests.support import load
from tests.support.load import attribute, handle, message, statistics, status
from weightwire.fabric.load.netlink import RdmaNetlink

DEVICE = message(load.NLDEV_CMD_GET, 1, handle(4, "mlx5_0"))
DEVICES = DEVICE + status(load.NLMSG_DONE, 1, 0)
COUNTERS = {"rdma_tx_bytes": 2**63 + 1, "rdma_rx_bytes": 2, "np_cnp_sent": 3}


def answer(body, sequence=2):
    return message(load.NLDEV_CMD_STAT_GET, sequence, body)


def counters_from(*datagrams, silent=False):
    kernel, user = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    deadline = time.monotonic() + (0.05 if silent else 20)
    with kernel, user, closing(RdmaNetlink(lambda: user, deadline)) as netlink:
        for datagram in datagrams:
            kernel.send(datagram)
        if not silent:
            kernel.shutdown(socket.SHUT_WR)
        return netlink.port_counters("mlx5_0", 1)


@pytest.mark.parametrize("nested", [0, load.NLA_F_NESTED])
def test_counters_are_read_with_or_without_the_nested_flag(nested):
    assert counters_from(DEVICES, answer(statistics(COUNTERS, nested))) == COUNTERS


def test_answers_and_errors_with_another_sequence_number_are_ignored():
    stale = [answer(statistics({"rdma_tx_bytes": 0}), 1), status(load.NLMSG_ERROR, 3, errno.EPERM)]
    assert counters_from(DEVICES, *stale, answer(statistics(COUNTERS))) == COUNTERS


def test_an_acknowledgement_is_not_an_error():
    acknowledgement = status(load.NLMSG_ERROR, 2, 0)
    assert counters_from(DEVICES, acknowledgement, answer(statistics(COUNTERS))) == COUNTERS


@pytest.mark.parametrize(
    "datagrams",
    [
        [status(load.NLMSG_ERROR, 1, errno.EPERM)],
        [DEVICE, status(load.NLMSG_DONE, 1, errno.EPERM)],
        [DEVICES, status(load.NLMSG_ERROR, 2, errno.EPERM)],
    ],
)
def test_the_kernels_error_is_raised(datagrams):
    with pytest.raises(PermissionError):
        counters_from(*datagrams)


def test_an_error_that_is_no_errno_is_malformed():
    with pytest.raises(ValueError, match="malformed"):
        counters_from(status(load.NLMSG_ERROR, 1, 2**31))


def test_an_interrupted_dump_is_refused():
    end = message(load.NLMSG_DONE, 1, bytes(4), load.NLM_F_DUMP_INTR)
    with pytest.raises(ValueError, match="changed"):
        counters_from(DEVICE, end, answer(statistics(COUNTERS)))


def test_a_device_of_another_namespace_is_refused():
    with pytest.raises(ValueError, match="does not list"):
        counters_from(status(load.NLMSG_DONE, 1, 0))


def test_silence_times_out():
    with pytest.raises(TimeoutError):
        counters_from(DEVICES, silent=True)


def entry(fields):
    return answer(attribute(load.HWCOUNTERS, attribute(load.HWCOUNTER_ENTRY, fields)))


MALFORMED = {
    "short header": bytes(7),
    "message of no length": bytes(16),
    "short message": answer(statistics(COUNTERS))[:-4],
    "attribute of no length": answer(bytes(4)),
    "no table": answer(b""),
    "no value": entry(attribute(load.ENTRY_NAME, b"a\0")),
    "narrow value": entry(attribute(load.ENTRY_NAME, b"a\0") + attribute(load.ENTRY_VALUE, b"1")),
    "short error": message(load.NLMSG_ERROR, 2, b""),
    "truncated datagram": answer(statistics(COUNTERS)) + answer(bytes(65536)),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_answer_is_refused(case):
    with pytest.raises(ValueError, match="malformed"):
        counters_from(DEVICES, MALFORMED[case], answer(statistics(COUNTERS)))


def test_damage_raises_only_what_the_sampler_expects():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        datagrams = [bytearray(DEVICES), bytearray(answer(statistics(COUNTERS)))]
        damaged = rng.choice(datagrams)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            counters_from(*datagrams)
        except (OSError, ValueError):
            refused += 1
    assert refused > 100
