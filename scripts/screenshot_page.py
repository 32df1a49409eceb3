"""Runs a swarm on loopback, and photographs the page in the middle of it. Needs torch and Chromium.

The transfers are real, and slowed by `max_upload_rate`. Loopback has no NIC to be busy, so each
holder takes a made-up load from a stand-in for its engine's metrics.

    PYTHONPATH=. python scripts/screenshot_page.py docs/page.png
"""

import argparse
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import torch

import weightwire as ww
from tests.support.browser import chromium
from weightwire.transport.http import HttpServer, Response, Route

NBYTES = 120_000_000
RATE = "8MB"
RACKS = ("rack-1", "rack-2", "rack-3")
READERS_PER_RACK = 4


def engine_metrics(request, _):
    load = random.Random(request.query["of"]).uniform(0.1, 0.95)
    return Response(f"vllm:kv_cache_usage_perc {load}\n".encode())


def weights(nbytes):
    return {"weight": torch.randint(256, (nbytes,), dtype=torch.uint8)}


def start_fleet(coordinator, stack):
    """Returns the clients that have yet to pull the newest step."""
    engines = HttpServer(socket.create_server(("127.0.0.1", 0)), {"/": Route(engine_metrics)}, bool)
    stack.enter_context(closing(engines))

    def client(name, rack):
        settings = {"name": name, "topology": {"rack": rack, "host": name}, "transport": "tcp"}
        settings["load_metrics_url"] = f"http://127.0.0.1:{engines.port}/?of={name}"
        return stack.enter_context(
            ww.connect(coordinator.address, max_upload_rate=RATE, **settings)
        )

    trainer = client("trainer", "rack-0")
    workers = [
        client(f"rollout-{READERS_PER_RACK * at + number:02}", rack)
        for at, rack in enumerate(RACKS)
        for number in range(READERS_PER_RACK)
    ]
    last, embedder, cache = weights(NBYTES), weights(67_000_000), weights(9_000_000)
    for each in (trainer, *workers):
        each.publish("acme/policy", "step-41", last)
    trainer.publish("acme/policy", "step-42", weights(NBYTES))
    for number in range(2):
        embedding = client(f"embed-{number}", "rack-0")
        embedding.publish("acme/embedder", "v3", embedder)
        embedding.publish("acme/embedder", "v3", cache, variant="compile-cache")
    reward = client("reward-trainer", "rack-0")
    for rank in (0, 1):
        shard = {"weight": ww.Shard(torch.zeros(1000), [1000 * rank], [4000])}
        reward.publish("acme/reward", "step-7", shard, rank=rank, world_size=4, run="a")
    return workers


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path")
    parser.add_argument("--theme", choices=("light", "dark"), default="light")
    parser.add_argument("--width", type=int, default=1320)
    arguments = parser.parse_args()
    with ww.serve(http="127.0.0.1:0") as coordinator, ExitStack() as stack, chromium() as browser:
        workers = start_fleet(coordinator, stack)
        page = browser.new_page(
            viewport={"width": arguments.width, "height": 600},
            color_scheme=arguments.theme,
            device_scale_factor=1.25,
            reduced_motion="reduce",
        )
        page.goto(f"http://{coordinator.http_address}/")
        with ThreadPoolExecutor(len(workers)) as threads:
            pulls = []
            for worker in workers:
                pulls.append(threads.submit(worker.pull, "acme/policy", "step-42"))
                time.sleep(0.1)
            page.locator(".swarm > .line", has_text=re.compile(r" [5-9]\d% of")).wait_for()
            page.screenshot(path=arguments.path, full_page=True)
            for pull in pulls:
                pull.result()


if __name__ == "__main__":
    main()
