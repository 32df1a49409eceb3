"""Deltas: sending only what has changed. They are only ever an optimisation.

A holder's `patches` come from two `snapshots`, or were `relayed` to it. A reader's `patcher` tries
them on the bytes that it has, and whatever then fails its check is fetched whole. `history` is what
a client remembers from one step to the next.
"""
