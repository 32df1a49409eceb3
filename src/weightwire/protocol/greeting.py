"""The first bytes that a holder sends, which settle the protocol's version before any parsing."""

import struct

PROTOCOL_VERSION = 1
MAGIC = b"WWIR"
NONCE_BYTES = 16
GREETING = struct.Struct(f"<4sI{NONCE_BYTES}s")  # Magic, version, nonce.

IDLE_SECONDS = 1800.0  # How long a connection is kept between pulls: a long training step.

MAX_OPEN_BYTES = 16 << 10  # All that a stranger can make a holder read.
MAX_REQUEST_BYTES = 1 << 20
MAX_REPLY_BYTES = 1 << 30  # The largest manifest.
