"""Holding and pulling. A `node` is what one client owns, and a `holding` is the caller's handle.

- `verbs`: each verb from start to end. Read `publish` and `pull` first.
- `contents`: the tensors, folders and snapshots in this process.
- `discovery`: finding versions and holders, and staying listed.
- `serving`: the holder's side of a connection.
- `reading`: the reader's side, from choosing sources to checked bytes.
- `origins`: the sources that are not peers, such as storage and the archive.
- `deltas`: sending only what has changed.
"""
