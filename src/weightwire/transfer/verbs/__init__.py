"""The verbs. `load`, `fetch`, `seed`, `stream` and `export` are all forms of `pull`."""
