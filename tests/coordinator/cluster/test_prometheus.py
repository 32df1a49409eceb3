"""A real Prometheus watches two coordinators and three clients, first in health and then not."""

import json
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import yaml

import weightwire as ww
from tests.support import layouts
from tests.support.cluster import ROOT, run_valkey
from tests.support.files import sha256_of
from tests.support.load import metrics_server
from tests.support.prometheus import run_prometheus
from tests.support.waiting import eventually, free_port
from weightwire.coordinator.metrics import census, meter

FILES = ROOT / "deploy/helm/weightwire/files"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
(GROUP,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"].removeprefix("Weightwire"): rule for rule in GROUP["rules"]}
QUERIES = [(p["title"], target) for p in DASHBOARD["panels"] for target in p.get("targets", [])]
VARIABLES = {"$__rate_interval": "5m", "$__range": "3600s", "$namespace": "prod"}
SIZE = {"count": 40}


@pytest.fixture
def fleet(tmp_path, spawn, monkeypatch):
    monkeypatch.setattr(meter, "SHARED_SECONDS", 0.2)
    (token := tmp_path / "scraper").write_text("scraper")
    keys = {"token": "secret", "metrics_token_file": str(token)}
    with ExitStack() as stack:
        valkey, engine = stack.enter_context(run_valkey()), stack.enter_context(metrics_server())
        coordinators = [
            stack.enter_context(ww.serve(http="127.0.0.1:0", store=valkey.url, **keys))
            for _ in range(2)
        ]
        ports = [free_port() for _ in range(3)]
        targets = [*(c.http_address for c in coordinators), *(f"127.0.0.1:{p}" for p in ports)]
        static = [{"targets": targets, "labels": {"namespace": "prod"}}]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(FILES / "alerts.yaml")],
            "scrape_configs": [
                {"job_name": job, "authorization": authorization, "static_configs": static}
                for job, authorization in (
                    ("weightwire", {"credentials_file": str(token)}),
                    ("stranger", {"credentials": "wrong"}),
                )
            ],
        }
        prometheus = stack.enter_context(run_prometheus(tmp_path, config))
        server = ",".join(coordinator.address for coordinator in coordinators)
        clients = [
            spawn(server, metrics_port=port, transport=way, load_metrics_url=engine.url, **keys)
            for port, way in zip(ports, ("tcp", "tcp", "auto"), strict=True)
        ]
        yield SimpleNamespace(
            prometheus=prometheus,
            valkey=valkey,
            coordinators=coordinators,
            server=server,
            clients=clients,
            targets=targets,
        )


def as_grafana_would(expression):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], expression)


def panel(prometheus, title):
    (target,) = [target for name, target in QUERIES if name == title]
    return prometheus.value(as_grafana_would(target["expr"]))


def alerts(prometheus):
    """Those that are firing, or that will if nothing changes."""
    found = {}
    for alert in prometheus.ask("alerts")["alerts"]:
        found.setdefault(alert["labels"]["alertname"].removeprefix("Weightwire"), []).append(alert)
        assert not re.search("<error|<no value>|{{|\\(\\)[.,]|  ", alert["annotations"]["summary"])
    return found


def test_prometheus_sees_a_transfer_and_each_kind_of_trouble(fleet, connect, monkeypatch):
    """One story, as Prometheus takes five seconds to find its targets."""
    only_the_token_scrapes(fleet)
    a_transfer_is_counted_once(fleet)
    a_corruption_fires_the_digest_alert(fleet)
    slow_ways_and_missing_ranks_are_noticed(fleet, connect, monkeypatch)
    every_query_has_data_and_names_what_exists(fleet.prometheus)
    the_loss_of_the_store_and_of_the_coordinators_is_noticed(fleet)


def only_the_token_scrapes(fleet):
    prometheus = fleet.prometheus
    eventually(lambda: prometheus.value('sum(up{job="weightwire"})') == 5, 60)
    eventually(lambda: prometheus.value('count(up{job="stranger"} == 0)') == 5)
    errors = {target["lastError"] for target in prometheus.ask("targets")["activeTargets"]}
    assert any("401" in error for error in errors)
    assert prometheus.query('{job="stranger", __name__=~"weightwire.*"}') == []


def a_transfer_is_counted_once(fleet):
    prometheus, (trainer, worker, _) = fleet.prometheus, fleet.clients
    received, served = (f"sum(weightwire_{way}_bytes_total)" for way in ("received", "served"))
    tensors = layouts.plain(**SIZE)
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    trainer.call("publish", "policy", "plain", **SIZE)
    worker.call("start_pull", "policy", "1", seconds_per_piece=60)
    eventually(lambda: 0 < prometheus.value(received) < nbytes)
    eventually(lambda: prometheus.value("sum(weightwire_readers)") == 1)
    eventually(lambda: prometheus.value("sum(weightwire_coordinator_readers)") == 2)
    assert panel(prometheus, "Pulls under way") == 1

    worker.call("hurry")
    report = worker.call("finish_pull")
    assert (report["sha256"], report["wire_bytes"]) == (sha256_of(tensors), nbytes)
    eventually(lambda: prometheus.value(received) == prometheus.value(served) == nbytes)
    eventually(lambda: prometheus.value("sum(weightwire_coordinator_holders)") == 4)
    assert (panel(prometheus, "Holders"), panel(prometheus, "Coordinators")) == (2, 2)
    assert panel(prometheus, "Failed pulls") == panel(prometheus, "Digest failures") == 0
    eventually(lambda: not alerts(prometheus))


def a_corruption_fires_the_digest_alert(fleet):
    prometheus, (trainer, worker, _) = fleet.prometheus, fleet.clients
    trainer.call("publish", "policy", "plain", version="2", count=1)
    trainer.call("change_a_byte")
    with pytest.raises(ww.WeightwireError, match="was changed"):
        worker.call("pull", "policy", "2")
    eventually(lambda: alerts(prometheus).keys() == {"DigestFailure", "PullsFailing"})
    (alert,) = alerts(prometheus)["DigestFailure"]
    assert (alert["state"], alert["labels"]["instance"]) == ("firing", fleet.targets[3])
    assert panel(prometheus, "Failed pulls") == panel(prometheus, "Digest failures") == 1

    # With a shorter window the series is an old one: the alert still sees the rise, and then ends.
    brief = RULES["DigestFailure"]["expr"].replace("15m", "2s")
    eventually(lambda: not prometheus.query(brief))
    assert prometheus.query(f"max_over_time(({brief})[5m:250ms])")


def slow_ways_and_missing_ranks_are_noticed(fleet, connect, monkeypatch):
    prometheus, client = fleet.prometheus, connect(fleet.server, token="secret")
    assert fleet.clients[2].call("pull", "policy", "1")["fallbacks"]  # The others serve only TCP.
    client.publish("half", "1", layouts.plain(count=1), rank=0, world_size=2, run="run")
    eventually(lambda: panel(prometheus, "Incomplete versions") == 1)
    eventually(lambda: "FallingBack" in alerts(prometheus))
    assert "VersionIncomplete" not in alerts(prometheus)

    monkeypatch.setattr(census, "time", SimpleNamespace(time=lambda: time.time() + 601))
    (alert,) = eventually(lambda: alerts(prometheus).get("VersionIncomplete"))
    assert (alert["state"], alert["labels"]["model"]) == ("firing", "half")


def every_query_has_data_and_names_what_exists(prometheus):
    for title, target in QUERIES:
        expression = as_grafana_would(target["expr"])
        result = eventually(lambda expression=expression: prometheus.query(expression))
        assert prometheus.unknown_names(expression) == [], title
        named = set(re.findall(r"{{\s*(\w+)\s*}}", target["legendFormat"]))
        assert all(named <= labels.keys() for labels, _ in result), title
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert prometheus.ask(f"label/{label}/values", **{"match[]": metric}) == ["prod"]
    for name, rule in RULES.items():
        assert prometheus.unknown_names(rule["expr"]) == [], name
    (group,) = prometheus.ask("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)

    misspelt = (
        "sum by (transprot) (rate(weightwire_recieved_bytes_total[1m])) or weightwire_redaers "
        'or weightwire_operations_total{outcome=~"ok|faild", verb="pull"} offset 1m'
    )
    assert prometheus.unknown_names(misspelt) == [
        *("weightwire_recieved_bytes_total", "weightwire_redaers"),
        *("outcome=faild", "verb=pull", "transprot"),
    ]


def the_loss_of_the_store_and_of_the_coordinators_is_noticed(fleet):
    prometheus = fleet.prometheus
    fleet.valkey.stop()
    eventually(lambda: len(alerts(prometheus).get("StoreDown", [])) == 2, 40)
    assert panel(prometheus, "Coordinators") == 0
    assert prometheus.value("min(weightwire_coordinator_store_failures_total)") > 0
    fleet.coordinators[0].close()
    eventually(lambda: len(alerts(prometheus)["StoreDown"]) == 1)
    assert "NoCoordinator" not in alerts(prometheus)
    fleet.coordinators[1].close()
    eventually(lambda: "NoCoordinator" in alerts(prometheus))
