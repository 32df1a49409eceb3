"""A real Prometheus on loopback, and a check of the names that a query uses."""

import json
import re
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from tests.support.cluster import Program
from tests.support.waiting import free_port
from tests.support.web import get

_LABEL_LIST = re.compile(r"\b(?:by|without|on|ignoring)\s*\(([^)]*)\)")
_NAME = re.compile(r"(?<![\w.])([a-zA-Z_:][\w:]*)(?![\w:]|\s*\()(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+)\s*(?:=~|!~|!=|=)\s*"([^"]*)"')
_WORDS = {"and", "or", "unless", "offset", "bool", "group_left", "group_right"}


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def ask(self, path, **query):
        reply = get(self.address, f"/api/v1/{path}?{urlencode(query)}")
        assert reply.status == 200, (query, reply.body)
        return json.loads(reply.body)["data"]

    def query(self, expression):
        """Pairs of labels and a value."""
        result = self.ask("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]

    def value(self, expression):
        """Of its one series, or `None`."""
        result = self.query(expression)
        assert len(result) <= 1, result
        return result[0][1] if result else None

    def unknown_names(self, expression):
        """The metrics, labels and values of labels in it that nothing has reported."""
        unknown, labels = [], set()
        # What is left of `sum by (a) (x)` looks like any other call.
        for metric, matchers in _NAME.findall(_LABEL_LIST.sub("", expression)):
            if metric in _WORDS:
                continue
            if not (series := self.ask("series", **{"match[]": metric})):
                unknown.append(metric)
                continue
            labels.update(*series)
            for label, pattern in _MATCHER.findall(matchers):
                has_label = any(label in each for each in series)
                values = self.ask(f"label/{label}/values") if has_label else []
                for one in pattern.split("|"):
                    if not any(re.fullmatch(one, value) for value in values):
                        unknown.append(f"{label}={one}")
        listed = re.findall(r"\w+", " ".join(_LABEL_LIST.findall(expression)))
        return unknown + [label for label in listed if label not in labels]

    def is_ready(self):
        with suppress(OSError):
            return get(self.address, "/-/ready").status == 200


@contextmanager
def run_prometheus(folder, config):
    (path := folder / "prometheus.yml").write_text(json.dumps(config))
    prometheus = Prometheus()
    program = Program(
        folder,
        "prometheus",
        f"--config.file={path}",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={prometheus.address}",
    )
    try:
        program.start()
        program.wait_until(prometheus.is_ready)
        yield prometheus
    finally:
        program.stop()
