"""`weightwire bench`: `run` interleaves the cases, `ends` are the two processes, `table` judges."""
