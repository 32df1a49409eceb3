"""ModelExpress's variables, which count after arguments and `WEIGHTWIRE_*`, and before defaults."""

from weightwire.aliases.peers import PeerDefaults, peer_defaults
from weightwire.aliases.reading import PREFIXES, given, shown, value_of
from weightwire.aliases.table import ALL_OTHERS, ROW_OF, ROWS, Row

__all__ = [
    "ALL_OTHERS",
    "PREFIXES",
    "ROWS",
    "ROW_OF",
    "PeerDefaults",
    "Row",
    "given",
    "peer_defaults",
    "shown",
    "value_of",
]
