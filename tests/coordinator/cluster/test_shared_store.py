"""Two `weightwire serve` on one real store, with real clients, and what may befall them."""

import itertools
import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

import weightwire as ww
from tests.modelexpress import test_races as races
from tests.modelexpress import test_sources as sources
from tests.modelexpress.support.servers import Calls, Served
from tests.support import layouts, sharding
from tests.support.cluster import run_valkey
from tests.support.layouts import assert_same_bytes
from tests.support.relay import Relay
from tests.support.waiting import after_first_piece, eventually

ON_KUBERNETES = pytest.mark.xdist_group("kubernetes")
STORES = ["valkey", pytest.param("kubernetes", marks=ON_KUBERNETES)]


def fresh_store(request, kind):
    """Its URL, and the variables that a coordinator needs for it."""
    server = request.getfixturevalue(kind)
    if kind == "valkey":
        return server.url_with(prefix=uuid.uuid4().hex), {}
    return server.store_url(), server.env


@contextmanager
def coordinators(url, *each):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(env):
            return stack.enter_context(Served("--store", url, WEIGHTWIRE_LEASE="3", **env))

        yield list(pool.map(start, each))


def weights(step):
    return layouts.plain(step, count=2, size=50_000)


def name_of(step):
    """In no order of their own."""
    return f"{step * 7919 % 1009}-{step}"


def step_of(version):
    return int(version.partition("-")[2])


class Run:
    """A trainer that keeps publishing, and workers that keep following it."""

    def __init__(self, trainer, workers):
        self.published, self.pulled = 0, [[] for _ in workers]
        self._stopping, self._last = threading.Event(), None
        self._pool = ThreadPoolExecutor()
        self._jobs = [self._pool.submit(self._train, trainer)]
        self._jobs += map(partial(self._pool.submit, self._follow), workers, self.pulled)

    def advance(self):
        """Until every worker has a version that was begun after this call."""
        goal = self.published + 1

        def has_advanced():
            assert [job.result() for job in self._jobs if job.done()] == []
            return all(steps and steps[-1] >= goal for steps in self.pulled)

        eventually(has_advanced, 60)

    def finish(self):
        self._stopping.set()
        for job in self._jobs:
            job.result()
        self._pool.shutdown()

    def _train(self, trainer):
        for step in itertools.count():
            if self._stopping.wait(0.1):
                self._last = step
            trainer.publish("m", name_of(step), weights(step))
            self.published = step + 1
            if self._last is not None:
                return

    def _follow(self, worker, steps):
        version = None
        while not steps or steps[-1] != self._last:
            version = worker.wait("m", version)
            with worker.pull("m", version) as holding:
                assert_same_bytes(holding.tensors, weights(step_of(version)))
            steps.append(step_of(version))


def assert_survives(connect, pair, fault, *, first_dies=False):
    """The fault falls in the middle of one pull, while others and publishes go on."""

    def client(begins_with, **settings):
        listed = pair if first_dies else [begins_with]
        made = connect([each.address for each in listed], timeout=40, **settings)
        directory = made._node.directory
        directory._in_use = list(map(str, directory._servers)).index(begins_with.address)
        return made

    client(pair[1]).publish("large", "1", layouts.plain())
    run = Run(client(pair[0]), [client(each) for each in pair])
    try:
        run.advance()
        with after_first_piece(fault):
            holding = client(pair[0], buffer_bytes="2MiB").pull("large", "1")
        assert_same_bytes(holding.tensors, layouts.plain())
        run.advance()
    finally:
        run.finish()
    for steps in run.pulled:
        assert steps == sorted(set(steps))
    for survivor in pair[first_dies:]:
        newcomer = connect(survivor.address)

        def held(model, newcomer=newcomer):
            return [(info.version, info.holders) for info in newcomer.versions(model)]

        eventually(lambda: held("m") == [(name_of(step), 1) for step in range(run.published)])
        eventually(lambda: held("large") == [("1", 2)])
        assert_same_bytes(newcomer.pull("m", name_of(0), serve=False).tensors, weights(0))


@pytest.mark.parametrize("kind", STORES)
def test_one_of_two_is_killed(request, kind, connect):
    url, env = fresh_store(request, kind)
    with coordinators(url, env, env) as pair:
        assert_survives(connect, pair, pair[0].kill, first_dies=True)


@pytest.mark.parametrize("fault", ["restart", "flush"])
def test_valkey_loses_everything(connect, fault):
    with run_valkey(password="a") as valkey, coordinators(valkey.url, {}, {}) as pair:
        assert_survives(connect, pair, getattr(valkey, fault))


@ON_KUBERNETES
def test_a_watch_expires(kubernetes, connect, capfd):
    url = kubernetes.store_url()
    entries = f"/apis/weightwire.dev/v1/namespaces/{url.partition('//')[2]}/entries"

    def edit_crd(operation):
        edit = {"op": operation, "path": "/spec/names/categories", "value": ["test"]}
        patch = "--type=json", "--patch", json.dumps([edit])
        kubernetes.kubectl("patch", "crd", "entries.weightwire.dev", *patch)

    def expire():
        """A change to the CRD makes the API server start its history again."""
        relay.cut()
        position = kubernetes.request("GET", entries)["metadata"]["resourceVersion"]
        edit_crd("add")
        edit_crd("remove")
        watch = f"{entries}?watch=1&timeoutSeconds=1&resourceVersion={position}"
        eventually(
            lambda: '"code":410' in kubernetes.kubectl("get", "--raw", watch, check=False).stdout
        )
        relay.mend()

    with Relay(kubernetes.port) as relay:
        relayed = kubernetes.kubeconfig_with(
            kubernetes.admin_token, f"https://127.0.0.1:{relay.port}"
        )
        talkative = {"KUBECONFIG": str(relayed), "MODEL_EXPRESS_LOG_LEVEL": "info"}
        with coordinators(url, talkative, kubernetes.env) as pair:
            assert_survives(connect, pair, expire)
    assert "watch has ended with status 410" in capfd.readouterr().err


@pytest.fixture(scope="module", params=STORES)
def pair(request):
    url, env = fresh_store(request, request.param)
    with coordinators(url, env, env) as started:
        yield [each.address for each in started]


@pytest.fixture
def stock(pair):
    with Calls(pair[0]) as one, Calls(pair[1]) as other:
        yield one, other


def test_ranks_that_use_different_coordinators_complete(pair, connect, model):
    ranks = [connect(address) for address in pair * 2]

    def publish(rank, step):
        state = {name: sharding.part(t, (0, 4, rank)) for name, t in weights(step).items()}
        ranks[rank].publish(model, str(step), state, rank=rank, world_size=4, run="a")

    for step in range(4):
        races.race(*(partial(publish, rank, step) for rank in range(4)))
        pulled = ranks[step].pull(model, str(step), serve=False, timeout=0)
        assert_same_bytes(pulled.tensors, weights(step))


def test_of_two_racing_with_other_bytes_exactly_one_wins(pair, connect, model):
    clients = [connect(address) for address in pair]

    def publish(who, version):
        try:
            return clients[who].publish(model, version, weights(who)) is not None
        except ww.Conflict:
            return False

    for version in map(str, range(10)):
        won = races.race(partial(publish, 0, version), partial(publish, 1, version))
        assert sorted(won) == [False, True]
        for client in clients:
            pulled = client.pull(model, version, serve=False, timeout=0)
            assert_same_bytes(pulled.tensors, weights(won.index(True)))


def test_a_publish_wakes_those_who_wait_at_the_other(pair, connect, model):
    trainer, worker = (connect(address, timeout=15) for address in pair)
    with ThreadPoolExecutor() as pool:
        waiting, pulling = pool.submit(worker.wait, model), pool.submit(worker.pull, model, "1")
        time.sleep(0.3)
        trainer.publish(model, "1", weights(1)).wait_for_readers(1)
        assert waiting.result(10) == "1"
        assert_same_bytes(pulling.result().tensors, weights(1))


def test_a_stock_source_with_megabytes_of_tensors(stock):
    tensors = [{"name": uuid.uuid4().hex, "addr": 2**40 + n, "size": n} for n in range(60_000)]
    sources.publish(stock[0], tensor_source={"tensors": tensors})
    for status, calls in zip((sources.READY, sources.STALE), stock, strict=True):
        assert sources.beat(calls, status=status)
        assert [sources.listed(each, status_filter=status) for each in stock] == [["w"], ["w"]]
    found = sources.metadata(stock[1]).worker.tensor_source.tensors
    assert [{"name": t.name, "addr": t.addr, "size": t.size} for t in found] == tensors


def test_stock_refit_races(stock, monkeypatch):
    monkeypatch.setattr(races, "ROUNDS", range(3))
    races.test_racing_for_the_last_slots_loses_no_shard(stock)
    races.test_a_deleted_version_never_turns_ready(stock)
    races.test_a_shard_never_goes_from_under_a_lease(stock)
    races.test_racing_to_create(stock)
