"""`ModelService`: a model's files, which the coordinator fetches into its cache and streams.

A request is checked as what was `asked`. `origins` pins that as one of the `snapshots`, whose
missing files are `downloads`. They leave as `chunks`, for as long as the client never `stalls`.
Nothing is kept in the store: all that outlives the process is in the cache, beside the files.
"""

from weightwire.modelexpress.server.models.service import Models

__all__ = ["Models"]
