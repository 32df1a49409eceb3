"""The live page in headless Chromium. A line in its console or a request elsewhere is a failure."""

import json
import re
import threading
from contextlib import ExitStack, closing
from functools import partial
from urllib.parse import urlsplit

import pytest
import torch
from playwright.sync_api import expect

import weightwire as ww
from tests.support import layouts, listed
from tests.support.browser import chromium
from tests.support.certificates import Authority
from tests.support.commands import run
from tests.support.dialling import FOREVER, held_in_mid_pull, in_background
from tests.support.files import write_checkpoint
from tests.support.layouts import assert_same_bytes
from tests.support.rules import ADMIN, look_often, replace, write_rules
from tests.support.waiting import eventually, free_port
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.web import rates
from weightwire.transport.throttle import Throttle

pytestmark = pytest.mark.xdist_group("page")
expect.set_options(timeout=30_000)

SMALL, WEIGHTS = {"w": torch.arange(1000)}, layouts.plain(count=24)
KINDS = ("model", "version", "rack", "holder", "reader")
WIRES = """wires => wires.map(wire => ["from", "to"].map(end => wire.closest(".swarm")
    .querySelector(`[data-card="${wire.dataset[end]}"] .name`).textContent))"""
SPILLS = "document.documentElement.scrollWidth > document.documentElement.clientWidth"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("weightwire.coordinator.directory.readers._MAX_LEASE_SECONDS", FOREVER)
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(ww.serve(**{"http": "127.0.0.1:0"} | settings))


@pytest.fixture
def visit(browser, serve):  # After `serve`, so that the pages close before their coordinators.
    faults = []

    def visit(coordinator, *, start="http://", failing=False, **options):
        """`failing` is for a test that makes requests fail, which Chromium reports as errors."""

        def heard(message):
            if not (failing and message.text.startswith("Failed to load resource")):
                faults.append(message.text)

        def asked(request):
            if urlsplit(request.url).netloc.rpartition("@")[2] != coordinator.http_address:
                faults.append(request.url)

        page = stack.enter_context(closing(browser.new_context(**options))).new_page()
        page.on("console", heard)
        page.on("request", asked)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.first_reply = page.goto(f"{start}{coordinator.http_address}/")
        return page

    with ExitStack() as stack:
        yield visit
    assert faults == []


@pytest.fixture
def unthrottle(monkeypatch):
    lifted, pace = threading.Event(), Throttle.pace
    monkeypatch.setattr(
        Throttle, "pace", lambda t, runs: [runs] if lifted.is_set() else pace(t, runs)
    )
    return lifted.set


def total(page, label):
    return page.locator("#totals > div", has_text=label).locator("b")


def card(page, name):
    return page.locator(".card").filter(has=page.get_by_text(name, exact=True))


def wires(page):
    return sorted(map(tuple, page.locator(".wire").evaluate_all(WIRES)))


def next_answer(page):
    for _ in range(2):  # The second is asked for only once the first is drawn.
        with page.expect_response("**/state.json"):
            pass


def test_a_swarm_from_an_empty_page_to_its_end(serve, visit, connect, unthrottle):
    page = visit(coordinator := serve(lease=4))
    expect(page.locator(".empty strong")).to_have_text(
        ["No models yet", "No transfers in flight", "No holders"]
    )

    def client(name, rack):
        slow = {"transport": "tcp", "max_upload_rate": "1MB", "buffer_bytes": "2MiB"}
        place = {"rack": rack, "host": name}
        return connect(
            coordinator.address, name=name, topology=place, stall_timeout=FOREVER, **slow
        )

    (trainer := client("trainer", "r1")).publish("policy", "step-1", WEIGHTS)
    with ExitStack() as stack:
        pulls = []
        for name in ("first", "second"):
            reader = client(name, "r2")
            pulls.append(
                stack.enter_context(in_background(reader, reader.pull, "policy", "step-1"))
            )
            eventually(lambda: len(trainer._node.directory.list("", 20)[0].readers) == len(pulls))
        for name in ("first", "second"):
            expect(card(page, name)).to_contain_text(re.compile(r"[1-9]\d?%[\d.]+ [kM]B/s"))
        assert wires(page) == [("first", "second"), ("trainer", "first")]
        expect(page.locator(".lane h4")).to_have_text(["r1", "r2"])
        expect(page.locator(".swarm > .line")).to_contain_text(
            re.compile(r"2 readers · \d+% of 48\.0 MB · .*B/s · .* left")
        )
        card(page, "first").click()
        expect(page.locator("#details .link")).to_have_text(["trainer", "second"])
        unthrottle()
        for pull, source in zip(pulls, ("trainer", "first"), strict=True):
            assert_same_bytes(pull.result().tensors, WEIGHTS)
            assert source in {each.name for each in pull.result().report.sources}
    expect(page.locator("#transfers")).to_contain_text("No transfers in flight")
    expect(page.locator(".rack .name")).to_have_text(["r1", "trainer", "r2", "first", "second"])
    expect(total(page, "Throughput")).to_have_text("idle")


def test_missing_ranks_are_named_until_they_come(serve, visit, connect):
    coordinator = serve()

    def publish(rank):
        shard = {"w": ww.Shard(torch.zeros(10), [10 * rank], [40])}
        client = connect(coordinator.address, name=f"rank-{rank}")
        client.publish("m", "1", shard, rank=rank, world_size=4, run="a")

    publish(0), publish(2)
    page = visit(coordinator)
    expect(page.locator(".version .facts > *")).to_have_text(["2 of 4 ranks", "lacks ranks 1, 3"])
    expect(page.locator("#totals")).to_contain_text("1 incomplete")
    publish(1), publish(3)
    expect(page.locator(".version .facts > *")).to_have_text(["160 B · 4 holders"])


def test_readers_that_follow_no_holder_are_wired_to_the_ranks_or_to_storage(
    serve, visit, connect, tmp_path
):
    address = (coordinator := serve()).address
    small = {"transport": "tcp", "buffer_bytes": "2MiB", "stall_timeout": FOREVER}
    for rank in range(2):
        half = dict(list(WEIGHTS.items())[rank::2])
        connect(address).publish("policy", "1", half, rank=rank, world_size=2, run="a")
    stored = (cold := connect(address, name="cold", **small)).resolve(
        write_checkpoint(tmp_path, WEIGHTS)
    )
    with (
        held_in_mid_pull(connect(address, name="worker", **small), "policy", "1") as finish_worker,
        held_in_mid_pull(cold, stored.model, stored.version) as finish_cold,
    ):
        page = visit(coordinator)
        expect(page.locator(".wire")).to_have_count(2)
        assert wires(page) == [("2 ranks", "worker"), ("Storage", "cold")]
        for finish in (finish_worker, finish_cold):
            assert_same_bytes(finish().tensors, WEIGHTS)


def test_a_thousand_holders_and_readers_make_a_small_page_that_reaches_each(serve, visit):
    coordinator, record = serve(lease=FOREVER), listed.record("big")
    listed.add_holders(coordinator._directory, record, 1000)
    listed.add_readers(coordinator._directory, record, 1000)
    page = visit(coordinator)
    for label in ("Holders", "Readers"):
        expect(total(page, label)).to_have_text("1,000")
    assert (page.locator(".rack").count(), page.locator(".card.group").count()) == (25, 25)
    assert page.locator("*").count() < 1000
    assert {("1,000 holders", "r0"), ("r3", "r7")} < set(wires(page))

    card(page, "r7").click()
    assert page.locator(".card").count() == 41
    assert {("reader-140", "reader-280"), ("reader-318", "reader-319")} < set(wires(page))
    card(page, "reader-300").hover()
    expect(page.locator(".wire[data-lit]")).to_have_count(2)

    page.get_by_role("button", name="r24 40 holders").click()
    page.get_by_role("button", name="Show more of 8 other holders").click()
    expect(page.locator(".holder .name")).to_have_text([f"holder-{n}" for n in range(960, 1000)])
    page.get_by_label("Filter").fill("HOLDER-777")
    expect(page.locator(".rack .name")).to_have_text(["r19", "holder-777"])
    page.reload()
    expect(page.locator(".rack .name")).to_have_text(["r19", "holder-777"])


def test_load_is_shown_by_rack_and_unknown_is_not_idle(serve, visit):
    coordinator, record = serve(lease=FOREVER), listed.record("m")
    for name, rack, load in [("a", "r1", 0.9), ("b", "r1", 0), ("c", "r1", None), ("d", "", None)]:
        listed.announce(coordinator._directory, record, listed.listing(name, rack, load=load))
    page = visit(coordinator)
    expect(page.locator(".holder")).to_have_text(["dn/a", "a90%", "b0%", "cn/a"])
    expect(page.locator(".summary")).to_have_text(
        ["no rack given1 holderload unknown", "r13 holdersmean load 45%▲ 1 busy"]
    )


def test_a_browser_logs_in_over_tls_and_sees_only_what_it_may(serve, visit, tmp_path, monkeypatch):
    look_often(monkeypatch)
    coordinator = serve(lease=FOREVER, **write_rules(tmp_path), **Authority(tmp_path).settings())
    for model in ("policy", "other"):
        holder = listed.listing(f"holder of {model}", f"rack of {model}")
        listed.announce(coordinator._directory, listed.record(model), holder)

    def log_in(token):
        login = {"http_credentials": {"username": "", "password": token}, "failing": True}
        return visit(coordinator, start="https://", ignore_https_errors=True, **login)

    stranger = log_in("wrong")
    assert stranger.first_reply.status == 401
    expect(stranger.locator("body")).to_contain_text("give it as the password")
    expect(log_in(ADMIN).locator(".title")).to_have_text(["other", "policy"])
    worker = log_in("worker")
    expect(worker.locator(".title")).to_have_text(["policy"])
    expect(total(worker, "Holders")).to_have_text("1")
    assert "other" not in worker.content()
    replace(tmp_path / "worker", "its successor")
    expect(worker.get_by_role("status")).to_have_text("Signed out")


def test_a_token_in_the_address_logs_in_too(serve, visit, connect):
    coordinator = serve(token="secret")
    connect(coordinator.address, token="secret").publish("m", "1", SMALL)
    page = visit(coordinator, start="http://me:secret@")
    page.locator(".holder").click()
    expect(page.locator("#details")).to_contain_text("m 1 8.0 kB")


def test_it_says_when_it_is_out_of_date_and_recovers(serve, visit, connect, monkeypatch):
    coordinator = serve(http=(http := f"127.0.0.1:{free_port()}"))
    connect(coordinator.address).publish("before", "1", SMALL)
    page = visit(coordinator, failing=True)
    pulse, trouble = page.get_by_role("status"), page.locator("#trouble")
    expect(pulse).to_have_text("Live")

    def fail(request):
        raise StoreError("<b>the disk is full</b>")

    monkeypatch.setattr(coordinator._directory, "list", fail)
    expect(trouble).to_contain_text("The store is not working: <b>the disk is full</b>")
    coordinator.close()
    expect(pulse).to_have_text("Unreachable")
    expect(trouble).to_contain_text(re.compile(r"What you see is \d+ s old"))
    expect(page.locator(".title")).to_have_text(["before"])
    connect(serve(http=http).address).publish("after", "1", SMALL)
    expect(page.locator(".title")).to_have_text(["after"])
    expect(pulse).to_have_text("Live")
    expect(trouble).to_be_hidden()


def test_a_narrow_window_and_the_keyboard(serve, visit, monkeypatch):
    monkeypatch.setattr(rates, "STALLED_SECONDS", 0)
    coordinator, record = serve(lease=FOREVER), listed.record("m" * 1000, "v" * 1000)
    listed.add_holders(coordinator._directory, record, 3)
    listed.add_readers(coordinator._directory, record, 3)
    listed.announce(coordinator._directory, record, listed.listing("n" * 200, "r" * 200))
    page = visit(coordinator, viewport={"width": 320, "height": 640})
    expect(page.locator("#totals")).to_contain_text("3 stalled")
    assert not page.evaluate(SPILLS)

    for control in page.locator("input, button").all():
        page.keyboard.press("Tab")
        expect(control).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#details h2")).to_have_text("n" * 200)
    assert not page.evaluate(SPILLS)
    page.keyboard.press("Tab")
    next_answer(page)
    expect(page.get_by_label("Close")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#details")).to_be_hidden()
    expect(page.locator(".holder").last).to_be_focused()


def test_names_stay_text_in_the_page_and_in_status(serve, visit):
    nasty = "<img src=x onerror=alert(1)></bdi>\"'&amp;\n\x1b[2J\x1b]0;x\x07\u202e{}"
    shown = "<img src=x onerror=alert(1)></bdi>\"'&amp;" + r"\n\x1b[2J\x1b]0;x\x07\u202e{}"
    model, version, rack, holder, reader = map(nasty.format, KINDS)
    # As bare listings, since our own client refuses such a name for itself or its rack.
    coordinator, record = serve(lease=FOREVER), listed.record(model, version)
    listed.announce(coordinator._directory, record, listed.listing(holder, rack))
    listed.join(coordinator._directory, record, listed.listing(reader, rack), 1, {holder: 1}, [1])
    page = visit(coordinator)
    page.locator(".version").click()
    page.locator(".card.reader").click()
    page.reload()  # Now from the address, which has the reader's name.
    places = {
        "model": [".title", ".swarm h3 > .name"],
        "version": [".version .name", ".swarm h3 .note"],
        "rack": [".summary .name", ".lane h4"],
        "holder": [".holder .name", ".card.complete > .name", "#details .link"],
        "reader": [".card.reader > .name", "#details h2"],
    }
    for kind in KINDS:
        for place in places[kind]:
            expect(page.locator(place)).to_have_text(shown.format(kind))
    assert page.locator("img").count() == 1, "only the logo"

    status = partial(run, "status", "--server", coordinator.address)
    _, of_holder, _, _, of_reader = status().stdout.splitlines()
    for line, kinds in ((of_holder, KINDS[:-1]), (of_reader, KINDS)):
        assert line.isprintable()
        assert all(shown.format(kind) in line for kind in kinds)
    as_json = status("--json").stdout
    assert as_json.strip().isprintable()
    (listing,) = json.loads(as_json)["versions"]
    (transfer,) = listing["transfers"]
    assert (listing["model"], listing["version"]) == (model, version)
    assert (transfer["place"]["rack"], transfer["name"]) == (rack, reader)
    assert transfer["sources"] == [holder]


def test_the_policy_stops_markup_and_other_hosts(browser, serve):
    """For the day that the page's own code gets a name wrong."""
    with closing(browser.new_page()) as page:
        page.goto(f"http://{serve().http_address}/")
        outcome = """async (action) => { try { await action() } catch { return "stopped" } }"""
        assert page.evaluate(f"({outcome})(() => document.body.innerHTML = '<b>')") == "stopped"
        other = f"http://{serve().http_address}/healthz"
        with page.expect_console_message(lambda message: "connect-src 'self'" in message.text):
            assert page.evaluate(f"({outcome})(() => fetch('{other}'))") == "stopped"
