"""Stages, log lines and spans."""

import json
import re

import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import weightwire as ww
from tests.support.layouts import blank_like, plain

STAGES = [
    "staging",
    "digests",
    "publication",
    "discovery",
    "handshake",
    "planning",
    "wire",
    "apply",
]


def test_both_sides_use_one_vocabulary_that_adds_up(connect, model):
    sent = connect().publish(model, "1", plain(), copy=True).report
    holding = connect().pull(model, "1", blank_like(plain()), staged=True)
    before = holding.report
    holding.apply()
    for report in (sent, before, holding.report):
        assert list(report.stages) == STAGES
        assert sum(report.stages.values()) == pytest.approx(report.seconds)
    spent = {stage for stage, seconds in sent.stages.items() if seconds}
    assert spent == {"planning", "staging", "digests", "publication"}
    assert all(before.stages.values())
    assert holding.report.stages["apply"] > before.stages["apply"]


def test_each_operation_logs_one_line_in_which_names_stay_text(connect, model, caplog):
    client, version = connect(), 'x" outcome="forged\n\x1b[2J'
    with caplog.at_level("INFO", "weightwire.operations"):
        client.publish(model, version, {"w": torch.ones(5)})
        client.pull(model, version, {"w": torch.zeros(5)}, staged=True).apply()
        list(client.stream(model, version))
        with pytest.raises(ww.LayoutMismatch):
            client.pull(model, version, {"w": torch.zeros(6)})
    records = [record for record in caplog.records if record.name == "weightwire.operations"]
    assert [(r.weightwire["operation"], r.weightwire["outcome"]) for r in records] == [
        *((verb, "ok") for verb in ("publish", "pull", "apply", "stream")),
        ("pull", "LayoutMismatch"),
    ]
    for record in records:
        line, facts = record.getMessage(), record.weightwire
        pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)
        assert {key: json.loads(value) for key, value in pairs} == facts
        assert (line.isprintable(), facts["version"]) == (True, version)
        assert sum(facts[stage] for stage in STAGES) == pytest.approx(facts["seconds"], abs=1e-5)
    assert records[1].weightwire["wire_bytes"] == 20


def test_spans_nest_under_the_callers_and_show_the_stages(connect, model, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # It can be set only once, for good.
    client = connect()
    with provider.get_tracer("test").start_as_current_span("step"):
        client.publish(model, "1", plain())
        report = client.pull(model, "1").report
        with pytest.raises(ww.NotFound):
            client.pull(model, "2", timeout=0)

    *spans, step = exporter.get_finished_spans()
    _, pull, failed = verbs = [span for span in spans if span.parent == step.context]
    assert [span.name for span in verbs] == ["weightwire.publish", *["weightwire.pull"] * 2]
    assert pull.attributes["weightwire.wire_bytes"] == report.wire_bytes
    assert (pull.status.is_ok, failed.status.is_ok) == (True, False)
    stages = [span for span in spans if span.parent == pull.context]
    for stage, seconds in report.stages.items():
        lengths = [span.end_time - span.start_time for span in stages if span.name == stage]
        assert sum(lengths) / 1e9 == pytest.approx(seconds, abs=1e-6)
