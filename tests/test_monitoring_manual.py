"""docs/monitoring.md says what the code and the rule file do."""

import re
from pathlib import Path
from typing import get_args

import torch
import yaml

import weightwire as ww
from tests.support.load import metrics_server
from tests.support.metrics import Page, scrape
from tests.support.waiting import eventually
from weightwire.coordinator.metrics import meter
from weightwire.telemetry.vocabulary import Fallback, Outcome, Verb
from weightwire.transfer.metrics_port import render

ROOT = Path(__file__).parent.parent
MANUAL = (ROOT / "docs/monitoring.md").read_text()


def quoted(text):
    return re.findall(r"`(\w+)`", text)


def test_the_tables_have_every_metric_with_its_type_and_labels(connect, monkeypatch):
    def all_with_samples():
        families = Page(render()).families + scrape(coordinator.http_address).families
        return all(family.samples for family in families) and families

    monkeypatch.setattr(meter, "SHARED_SECONDS", 0)
    with (
        metrics_server() as engine,
        ww.serve(http="127.0.0.1:0", lease=4) as coordinator,
        connect(coordinator.address, load_metrics_url=engine.url) as client,
    ):
        client.publish("model", "1", {"w": torch.ones(1)})
        families = eventually(all_with_samples)
    served = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in families
        if not family.name.startswith("process_")
    }
    assert served.pop("weightwire_build_info") == ("gauge", {"release", "role"})
    rows = re.findall(r"^\| `(weightwire_\w+)` \| (\w+) \|([^|]*)\|", MANUAL, re.MULTILINE)
    assert {name: (kind, set(quoted(labels))) for name, kind, labels in rows} == served


def test_it_has_every_value_of_a_label_and_every_alert():
    for label, values in (("operation", Verb), ("outcome", Outcome)):
        assert quoted(re.search(rf"\n\| `{label}` \|(.*)", MANUAL)[1]) == list(get_args(values))
    reasons = MANUAL.partition("| `reason` | Meaning |")[2].partition("\n\n")[0]
    assert re.findall(r"\n\| `(\w+)`", reasons) == list(get_args(Fallback))
    rules = yaml.safe_load((ROOT / "deploy/helm/weightwire/files/alerts.yaml").read_text())
    alerts = [rule["alert"] for group in rules["groups"] for rule in group["rules"]]
    assert re.findall(r"\n\| `(Weightwire\w+)`", MANUAL) == alerts
