"""Runs the benchmarks, and writes their tables and plots into docs/performance.md."""
