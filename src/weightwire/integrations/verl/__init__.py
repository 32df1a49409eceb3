"""Importing this gives verl a checkpoint engine named `weightwire`. It has no names to call.

verl imports it in every process, as a plug-in of `import verl`, so it loads neither verl's
checkpoint engines, which take seconds, nor anything of weightwire's data path.
"""

from weightwire.integrations.verl.hook import install

install()
