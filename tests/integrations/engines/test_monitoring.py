"""Metrics and JSON logs inside an engine, beside the engine's own."""

import json

from tests.integrations.engines.support.sites import assert_runs, offering, update
from tests.support.metrics import scrape
from tests.support.waiting import free_port


def test_each_rank_has_a_port_and_logs_whole_objects(site):
    first, second, port = site.weights("llama"), site.published("llama"), free_port()
    env = {"WEIGHTWIRE_METRICS_PORT": f"{port}-{port + 1}", "WEIGHTWIRE_LOG_FORMAT": "json"}
    engine = offering(site.start(first, tp=2, env=env))
    update(engine, second)
    assert_runs(engine, second)

    ours = [json.loads(line) for line in engine.log.splitlines() if '"logger": "weightwire' in line]
    pulls = [
        line for line in ours if line.get("version") == second.version and "wire_bytes" in line
    ]
    assert {line["pid"] for line in pulls} == set(engine.rank_pids())
    pages = [scrape(f"127.0.0.1:{port + rank}") for rank in range(2)]
    assert all(page("received_bytes_total", transport="storage") for page in pages)
    from_peers = [
        page("received_bytes_total") - page("received_bytes_total", transport="storage")
        for page in pages
    ]
    assert sum(from_peers) == sum(line["wire_bytes"] for line in pulls) >= second.nbytes
    assert "weightwire_received" not in str(engine.get("/metrics")[1])
