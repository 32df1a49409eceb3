"""Holding and pulling.

A holder: `holder` accepts, `session` answers, `offer` is what is served, `presence` keeps it
listed. A reader: `pull` leads, `roster` knows who has the version, `sources` decides whom to use,
`dialer` opens them, `peer` and `stored` read, `wire` runs the lanes, `fill` keeps count, and
`relay` shows that count to its own readers.
"""
