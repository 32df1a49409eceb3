"""`weightwire bench --suite sync`, in Markdown."""

import argparse

from benchmarks.rows import MARKDOWN
from weightwire.cli.bench.run import run_bench

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", help="of each model (default: by part)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    run_bench(None, options.size, options.rounds, False, suite="sync", style=MARKDOWN)
