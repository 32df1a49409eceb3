"""The `sync` suite, whose parts are `steps`, `slices` and `plans`.

Each part has child processes, which alone import torch: `ranks`, `slices_end` and `plans_end`.
"""
