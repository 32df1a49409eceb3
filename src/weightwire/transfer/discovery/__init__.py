"""A client's dealings with the directory: the coordinator, or else the `peer_directory`.

A `lookup` finds a version there or in the archive, and a `roster` is one pull's view of who has it.
The `heartbeat` keeps offers listed, and `following` says what this client has read.
"""
