"""torch.compile of a small Llama: cold, and then in a replica that gets the first one's cache.

Each replica is a new process with empty folders of its own, as on a new host. That includes
TMPDIR, where Inductor keeps its precompiled headers. The second's time includes the transfer.
"""

import argparse
import tempfile
import time
from pathlib import Path

import weightwire as ww
from benchmarks.rows import MOST, marked, median_of, say_rows, time_row
from weightwire.cli.worker import Worker
from weightwire.integrations.compile_caches import CompileCaches

HERE = Path(__file__).parent


class Replica:
    def start(self, server, name, layers):
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=layers, **sizes))
        tokens = torch.arange(32)[None]
        self.caches = CompileCaches(ww.connect(server, compile_caches="torch"), name)
        with torch.no_grad():
            expected = model.eval()(tokens, use_cache=False).logits
            began = time.perf_counter()
            self.caches.install()
            logits = torch.compile(model)(tokens, use_cache=False).logits
            compiled = time.perf_counter()
        self.caches.publish()
        times = {"seconds": compiled - began, "publish_seconds": time.perf_counter() - compiled}
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        return times | self.caches.report()


def replica(home):
    (home / "tmp").mkdir(parents=True)
    folders = {"TMPDIR": "tmp", "TORCHINDUCTOR_CACHE_DIR": "inductor", "WEIGHTWIRE_CACHE_DIR": "ww"}
    env = {variable: str(home / name) for variable, name in folders.items()}
    env |= {"PYTHONPATH": f"{HERE.parent}:{HERE.parent / 'src'}", "HF_HUB_OFFLINE": "1"}
    return Worker("benchmarks.compile_cache:Replica", env=env)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=2)
    arguments = parser.parse_args()
    rounds = []
    with ww.serve() as coordinator:
        for number in range(arguments.rounds):
            start = ("start", coordinator.address, f"round-{number}", arguments.layers)
            with (
                tempfile.TemporaryDirectory() as root,
                replica(Path(root, "first")) as first,
                replica(Path(root, "second")) as second,
            ):
                rounds.append((first.call(*start), second.call(*start)))
    cold, warm = zip(*rounds, strict=True)
    say_rows(
        [time_row("Compiling with a peer's cache: time, against cold", warm, cold, MOST, 0.25)]
    )
    hits, misses = (sum(each[count] for each in warm) for count in ("hits", "misses"))
    print(f"- Hits: {hits}. Misses, of which the target allows none: {marked(misses, not misses)}.")
    install, publish = median_of(warm, "install_seconds"), median_of(cold, "publish_seconds")
    print(f"- Publishing the cache takes {publish:.2f} s, and installing it {install:.2f} s.")


if __name__ == "__main__":
    main()
