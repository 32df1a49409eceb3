"""ModelExpress's variables, which count after arguments and `WEIGHTWIRE_*`, and before defaults."""

from weightwire.aliases.peers import PeerDefaults, peer_defaults

__all__ = ["PeerDefaults", "peer_defaults"]
