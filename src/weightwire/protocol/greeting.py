"""The first bytes that a holder sends, which settle the protocol's version before any parsing."""

import struct

PROTOCOL_VERSION = 1
MAGIC = b"WWIR"
NONCE_BYTES = 16
GREETING = struct.Struct(f"<4sI{NONCE_BYTES}s")  # Magic, version, nonce.

# A holder that requires TLS waits for a handshake. So a plain reader that hears nothing knocks,
# with an empty request. A plain holder passes over that, and the other kind says what it needs.
KNOCK = bytes(4)
KNOCK_AFTER_SECONDS = 0.2
NEEDS_TLS = GREETING.pack(b"WTLS", PROTOCOL_VERSION, b"")

IDLE_SECONDS = 1800.0  # How long a connection is kept between pulls: a long training step.

MAX_OPEN_BYTES = 16 << 10  # All that a stranger can make a holder read.
MAX_REQUEST_BYTES = 1 << 20
MAX_REPLY_BYTES = 1 << 30  # The largest manifest.
