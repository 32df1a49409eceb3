"""How busy a holder is, from its NIC and its engine."""

from weightwire.fabric.load.sampler import LoadSampler

__all__ = ["LoadSampler"]
