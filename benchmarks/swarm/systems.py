"""Gets each system's processes to where only the move itself is left."""

import secrets
import signal
import tempfile

from benchmarks.peers import ENVIRONMENT, PATHS
from benchmarks.swarm.cases import GLOO, MODELEXPRESS, WEIGHTWIRE
from benchmarks.swarm.nursery import Nursery


def _all(ends, method):
    for end in ends:
        end.begin(method)
    for end in ends:
        end.result()


class Weightwire:
    end = "Peer"
    source_takes_part = spins = False

    def __init__(self):
        self.nursery = Nursery("benchmarks.swarm.ends")

    def connect(self, stack, trial, sources, readers, step):
        token, host = secrets.token_hex(16), trial.hosts()[0]
        coordinator = stack.enter_context(self.nursery.fork("Coordinator", host))
        server = coordinator.call("serve", host.address, token)
        for end in (*sources, *readers):
            rack = end.host.rack if trial.racks else None
            end.call("connect", server, token, end.host.name, end.host.address, rack, str(step))
        _all(sources, "publish")
        for reader in readers:
            reader.call("warm_up")


class Gloo:
    end = "Rank"
    source_takes_part, spins = True, False

    def __init__(self):
        self.nursery = Nursery("benchmarks.swarm.baselines.gloo", env={"OMP_NUM_THREADS": "1"})

    def connect(self, stack, trial, sources, readers, step):
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/run"))
        ranks = [*sources, *readers]
        for end in ranks:
            end.call("flatten")  # One at a time, as it takes twice the memory.
        for rank, end in enumerate(ranks):
            end.begin("join", f"{folder}/store", end.host.address, rank, len(ranks))
        for end in ranks:
            end.result()


class ModelExpress:
    """It has no server here, so it is spared the discovery that weightwire's times include."""

    end = "Peer"
    source_takes_part, spins = False, True

    def __init__(self, python):
        env = ENVIRONMENT | PATHS["ModelExpress over TCP"] | {"UCX_NET_DEVICES": "eth0"}
        self.nursery = Nursery("benchmarks.swarm.baselines.modelexpress", python, env, quiet=True)

    def connect(self, stack, trial, sources, readers, step):
        (source,) = sources
        offer = source.call("register", source.host.name, source.host.address)
        for reader in readers:
            reader.call("register", reader.host.name, reader.host.address)
            reader.call("meet", *offer)
            reader.signal(signal.SIGSTOP)  # Until the start, because it spins a core when idle.


def start(name, modelexpress_python):
    if name == MODELEXPRESS:
        return ModelExpress(modelexpress_python)
    return {WEIGHTWIRE: Weightwire, GLOO: Gloo}[name]()
