"""Reading a page of metrics, with prometheus_client's parser."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.web import get

HOSTILE = "<script>alert(1)</script>\"'\\n} 1\nFORGED\r\x1b[2J\x9b\u2028%s{0}é"


class Page:
    def __init__(self, body):
        self.families = list(text_string_to_metric_families(body.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series of `weightwire_NAME` with these labels, of which there are some."""
        found = [value for each, value in self._of(name) if labels.items() <= each.items()]
        assert found, f"no series {name} {labels}"
        return sum(found)

    def by(self, name, label):
        """Without the zeros."""
        values = {labels[label] for labels, value in self._of(name) if value}
        return {value: self(name, **{label: value}) for value in values}

    @property
    def series(self):
        return {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}

    def _of(self, name):
        return [(s.labels, s.value) for s in self.samples if s.name == f"weightwire_{name}"]


def scrape(address, token=None, **options):
    reply = get(address, "/metrics", token, **options)
    assert reply.status == 200, reply.body
    return Page(reply.body)
