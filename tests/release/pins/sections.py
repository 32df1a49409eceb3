"""Each record's sections, and what gives today's facts for them."""

from tests.release.pins import configuration, monitoring, outputs, python, wire

RECORDS = {
    "public": {
        "python": python.names,
        "plug-ins": python.plug_ins,
        "commands": configuration.commands,
        "settings": configuration.settings,
        "aliases": configuration.aliases,
        "chart": configuration.chart_values,
        "json": outputs.json_keys,
        "routes": monitoring.routes,
        "metrics": monitoring.metrics,
        "words": monitoring.words,
    },
    "wire": {"protobuf": wire.protobuf, "dtypes": wire.dtypes, "paired roles": wire.paired_roles},
}
