"""What one refresh of the live page costs the coordinator, and what drawing it costs Chromium.

The fleets are listings in a real directory, with no processes behind them.

    python -m benchmarks.page
"""

import argparse
import statistics
import time
from pathlib import Path

import weightwire as ww
from tests.support import listed
from tests.support.browser import chromium
from weightwire.coordinator.access.callers import ALMIGHTY
from weightwire.coordinator.directory import readers as seats
from weightwire.coordinator.web.state import State
from weightwire.settings import LEVELS

FOREVER = 3600
ROUNDS = 5
FLEETS = [(1000, 0, 1), (1000, 1000, 1), (5000, 1000, 1), (1, 0, 2000)]


def fill(directory, holders, readers, versions):
    for number in range(versions):
        record = listed.record(f"model-{number % 50}", f"step-{number}")
        listed.add_holders(directory, record, holders)
    listed.add_readers(directory, record, readers)


def on_the_server(directory):
    """The CPU time from the store to the compressed answer, and that answer's size."""
    spent = []
    for _ in range(ROUNDS):
        began = time.thread_time()
        size = len(State(directory, LEVELS).seen_by(ALMIGHTY).gzipped)
        spent.append(time.thread_time() - began)
    return 1000 * statistics.median(spent), size


def in_the_browser(page, address):
    """Script, style and layout: the first drawing, and the main thread's work for each refresh."""
    page.goto(f"http://{address}/")
    page.locator(".model").first.wait_for()
    first = page.evaluate("performance.getEntriesByName('draw')[0].duration")
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

    began = busy()
    for _ in range(ROUNDS):
        with page.expect_request_finished():
            pass
    page.wait_for_timeout(500)
    return first, 1000 * (busy() - began) / ROUNDS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER")
    folder = parser.parse_args().screenshots
    seats._MAX_LEASE_SECONDS = FOREVER  # Nobody renews them.
    print("| Holders | Readers | Versions | Server | Answer | First drawing | Each refresh |")
    print("|---|---|---|---|---|---|---|")
    with chromium() as browser:
        for holders, readers, versions in FLEETS:
            with ww.serve(http="127.0.0.1:0", lease=FOREVER) as coordinator:
                directory = coordinator._directory
                fill(directory, holders, readers, versions)
                server, size = on_the_server(directory)
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                first, each = in_the_browser(page, coordinator.http_address)
                if folder:
                    page.screenshot(path=folder / f"{holders}-{readers}.png", full_page=True)
                page.close()
            print(
                f"| {holders * versions:,} | {readers:,} | {versions:,} | {server:.0f} ms "
                f"| {size / 1000:.0f} kB | {first:.0f} ms | {each:.0f} ms |"
            )


if __name__ == "__main__":
    main()
