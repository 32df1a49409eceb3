"""What the kernel, an engine's metrics and a node's variables say of a host."""

import os
import socket
import time
from contextlib import closing

from tests.reliability.fuzz.base import Target, fresh_folder, target, variables
from tests.support import load
from tests.support.canned import answering, http_reply
from weightwire.fabric import topology
from weightwire.fabric.load.engine import kv_cache_use
from weightwire.fabric.load.netlink import RdmaNetlink
from weightwire.fabric.load.rdma import RdmaPorts
from weightwire.fabric.rdma import ports
from weightwire.fabric.rdma.ucx_devices import ucx_net_devices
from weightwire.settings import LEVELS, Settings

_LEFT_OUT = (OSError, ValueError)  # The sampler then does without that load.


@target
def netlink():
    def check(*datagrams):
        kernel, user = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with kernel, user, closing(RdmaNetlink(lambda: user, time.monotonic() + 20)) as netlink:
            for datagram in datagrams[:32]:  # More would not fit the socket.
                kernel.send(datagram)
            kernel.shutdown(socket.SHUT_WR)
            assert all(0 <= n < 2**64 for n in netlink.port_counters("mlx5_0", 1).values())

    counters = load.statistics({"rdma_tx_bytes": 1, "rdma_rx_bytes": 2})
    seed = [load.message(load.NLDEV_CMD_GET, 1, load.handle(4, "mlx5_0"))]
    seed += [load.status(load.NLMSG_DONE, 1, 0), load.status(load.NLMSG_ERROR, 2, 0)]
    seed += [load.message(load.NLDEV_CMD_STAT_GET, 2, counters)]
    return Target(check, [seed], _LEFT_OUT, is_sequence=True)


@target
def metrics_page():
    def check(url, head, page):
        with answering(http_reply(head, page)):
            assert 0 <= kv_cache_use(os.fsdecode(url), time.monotonic() + 20) <= 1

    page = b'# TYPE x gauge\nvllm:kv_cache_usage_perc{model="a\\"b",rank="0"} 0.25 17\n'
    seed = b"http://u:p@engine.invalid:8000/metrics?x", b"HTTP/1.1 200 OK"
    return Target(check, [(*seed, page), (*seed, b"sglang:token_usage 1e-3\n")], _LEFT_OUT)


@target
def node():
    """None of this may stop a client, so nothing is refused."""
    port = "class/infiniband/mlx5_0/ports/1"
    names = [f"{port}/{name}" for name in ("rate", "state", "gid_attrs/ndevs/0")]
    names += [f"{port}/counters/port_xmit_data", f"{port}/counters/port_rcv_data", "topology/rack"]
    sysfs = fresh_folder("sys", dict.fromkeys(names, b""))

    def no_netlink():
        raise OSError("there is none")

    def check(devices, place, *texts):
        for name, text in zip(names, texts, strict=True):
            (sysfs / name).write_bytes(text)
        folder = os.fsencode(sysfs / "topology")
        with variables(
            UCX_NET_DEVICES=devices, WEIGHTWIRE_TOPOLOGY=place, DYN_TOPOLOGY_MOUNT_PATH=folder
        ):
            assert ucx_net_devices().allows("mlx5_0:1") >= ucx_net_devices().asks_for("mlx5_0:1")
            RdmaPorts(sysfs, no_netlink, time.monotonic).read((), time.monotonic() + 20)
            ours = topology.find_place(Settings.gather({}))
        "".join(ours.values()).encode()  # As a listing does.
        assert topology.distance(ours, ours, LEVELS, same_machine=True) == 0
        ports.describe(ports.listed_ports(sysfs)[0], sysfs)

    files = b"100 Gb/sec (4X EDR)\n", b"4: ACTIVE\n", b"eth0\n", b"12\n", b"34\n", b"r3\n"
    places = b"rack=r3,host=n7", b'{"rack": "r3", "numa": 0}', b""
    return Target(check, [(b"^mlx5_[1-3]:1,eth0", place, *files) for place in places], ())
