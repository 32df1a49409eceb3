"""`weightwire bench`. `run` chooses between the `pull` suite and the `sync` suite."""
