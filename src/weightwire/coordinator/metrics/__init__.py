"""Metrics: the `meter` counts calls, and the `census` sums up the directory by model."""
