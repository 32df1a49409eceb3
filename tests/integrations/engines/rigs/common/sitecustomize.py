"""Python imports this at its start, in the engines' environments."""

import gc

import rig_probe

# By default, a quarter of the time that an engine's import takes goes to looking for garbage.
gc.set_threshold(100_000)
rig_probe.install()
