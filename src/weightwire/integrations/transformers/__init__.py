"""A live transformers model as a source or a destination, under its checkpoint's names."""

from weightwire.integrations.transformers.meta import materialize
from weightwire.integrations.transformers.views import shards

__all__ = ["materialize", "shards"]
