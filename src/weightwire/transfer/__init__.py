"""Holding and pulling.

A holder: `holder` accepts, `door` admits, `session` answers, `offer` is what is served, and
`presence` keeps it listed. A reader: `pull` leads, `roster` knows who has the version, `feeds`
keeps its picks, `sources` has them open in time, `dialer` opens them, `peer` and `stored` read,
`wire` runs the lanes, `fill` keeps count, and `relay` shows that count to its own readers.

For storage, `crew` asks other readers to help, and `outlet` answers them. `fetch` and `seed` are
pulls into a `folder`.
"""
