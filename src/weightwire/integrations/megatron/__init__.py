"""A megatron-core `GPTModel` as a source or a destination, under Hugging Face's names."""

from weightwire.integrations.megatron.rules import Part, split
from weightwire.integrations.megatron.views import shards

__all__ = ["Part", "shards", "split"]
