"""Holding and pulling.

A holder: `holder` accepts, `session` answers, `offer` is what is served, `presence` keeps it
listed. A reader: `pull` leads, `sources` finds and retries, `peer` and `stored` read, `fill` keeps
count.
"""
