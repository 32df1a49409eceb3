"""The page's benchmarks, in the order in which they run."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    module: str
    flags: str
    tiny: str  # More flags, which override those. They only show that it runs.
    minutes: float  # On two idle cores.
    makes_networks: bool = False  # It needs root. Any other gets a network with only loopback.
    plot: str = ""  # The file that it draws, beside the page.


def _each(flag, values):
    return " ".join(f"{flag} {value}" for value in values.split())


def _engine(name, minutes):
    return Benchmark("engines", f"--engine {name} --rounds 1", "--model smollm2", minutes)


BENCHMARKS = {
    "peers": Benchmark("peers", "--rounds 3", "--size 20MB --rounds 1", 6),
    "sync": Benchmark("sync", "--rounds 3", "--size 4MB --rounds 1", 2.5),
    "swarm": Benchmark(
        "swarm",
        "--no-baselines " + _each("--case", "eight thirty-two stripe kill racks delay simulated"),
        "--size 4MiB",
        3,
        makes_networks=True,
    ),
    "loaders": Benchmark(
        "storage", "--only load --rounds 2", "--size 8MiB --rounds 1", 3, makes_networks=True
    ),
    "storage": Benchmark(
        "storage",
        "--rounds 1 " + _each("--only", "fleet hosts tp memory"),
        "--size 8MiB",
        4,
        makes_networks=True,
    ),
    "coordinator": Benchmark("coordinator", "--holders 500 5000", "--holders 20 --readers 10", 5.5),
    "deltas": Benchmark(
        "deltas", "--size 512MiB --rounds 3", "--size 8MiB --rounds 1", 2, makes_networks=True
    ),
    "vllm": _engine("vllm", 2),
    "sglang": _engine("sglang", 2.5),
    "tls": Benchmark("tls", "--rounds 3", "--size 4MiB --rounds 1", 0.7),
    "lists": Benchmark("modelexpress_lists", "--rounds 5", "--rounds 1", 0.5),
    "files": Benchmark("modelexpress_files", "--rounds 5", "--size 8MiB --rounds 1", 0.5),
    "caches": Benchmark("compile_cache", "--rounds 1", "--layers 1", 0.8),
    "page": Benchmark("page", "", "", 0.8),
    "rivals": Benchmark(
        "swarm",
        "--size 32MiB --limit 30 " + _each("--case", "eight racks delay sweep simulated"),
        "--size 2MiB --limit 0.25",
        3.5,
        makes_networks=True,
        plot="swarm.svg",
    ),
    # These time nothing, so a busy machine gives the same figures.
    "finetune": Benchmark(
        "deltas.finetune", "--rate 1e-6 1e-5 --steps 16 --every 16", "--rate 1e-6 --steps 1", 1.5
    ),
    "thousand": Benchmark("swarm", "--case thousand", "--size 1MiB", 3),
}
