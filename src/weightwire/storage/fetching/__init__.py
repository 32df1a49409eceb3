"""Where fetched files go.

A `destination` is a folder, perhaps an entry of the `cache`. Its `journal` has the digest of each
block that has come, and `leftovers` are the files of an earlier version.
"""
