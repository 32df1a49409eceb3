"""What Prometheus and the kubelet ask for: routes, metrics with their labels, and alerts."""

from contextlib import contextmanager
from typing import get_args
from unittest import mock

import torch
import yaml

import weightwire as ww
from tests.release.pins.python import ROOT
from tests.support.load import metrics_server
from tests.support.metrics import Page, scrape
from tests.support.waiting import eventually
from tests.support.web import get
from weightwire.coordinator.metrics import meter
from weightwire.coordinator.web import site
from weightwire.telemetry import vocabulary
from weightwire.transfer import metrics_port
from weightwire.transport.http import OpenRoute


def routes():
    with mock.patch.object(site, "HttpServer", wraps=site.HttpServer) as made, _fleet() as address:
        # The other files, and the document that they draw, are the page's own affair.
        served = {path: route for path, route in made.call_args.args[1].items() if "." not in path}
        assert {get(address, path).status for path in served} == {200}
    return {
        f"{who}({path})": "open" if isinstance(route, OpenRoute) else "needs a token"
        for who, table in (("A coordinator", served), ("A client or a seed", metrics_port.ROUTES))
        for path, route in table.items()
    }


def metrics():
    def all_with_samples():
        families = Page(metrics_port.render()).families + scrape(address).families
        return all(family.samples for family in families) and families

    with mock.patch.object(meter, "SHARED_SECONDS", 0), _fleet() as address:
        families = eventually(all_with_samples)
    facts = {}
    for family in families:
        if not family.name.startswith("process_"):
            name = family.name + "_total" * (family.type == "counter")
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            # One more label would split the series that a query expects.
            facts[name] = f"{family.type} {{{', '.join(sorted(labels))}}}"
    return facts


def words():
    rules = yaml.safe_load((ROOT / "deploy/helm/weightwire/files/alerts.yaml").read_text())
    groups = {
        "The label `operation`": get_args(vocabulary.Verb),
        "The label `stage`": get_args(vocabulary.Stage),
        "The label `outcome`": get_args(vocabulary.Outcome),
        "The label `reason`": get_args(vocabulary.Fallback),
        "Alerts": [rule["alert"] for group in rules["groups"] for rule in group["rules"]],
    }
    return {f"{group}({word})": "" for group, some in groups.items() for word in some}


@contextmanager
def _fleet():
    """Yields the coordinator's HTTP address."""
    with (
        metrics_server() as engine,
        ww.serve(http="127.0.0.1:0", lease=4) as coordinator,
        ww.connect(coordinator.address, load_metrics_url=engine.url) as client,
    ):
        client.publish("model", "1", {"w": torch.ones(1)})
        yield coordinator.http_address
