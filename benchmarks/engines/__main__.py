"""Each engine's loading against its own loader and a bare pull, and its pause against one copy."""

import argparse
import os
import re
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import weightwire as ww
from benchmarks.rows import MOST, row, say_rows
from tests.integrations.engines.support import download, servers
from tests.support.waiting import eventually
from weightwire.cli.output import note
from weightwire.cli.worker import Worker
from weightwire.integrations import fleet

HERE = Path(__file__).parent
PROMPT = [list(range(5, 13))]
UPDATES_PER_ROUND = 4
# What each engine itself says of building the model and loading it.
WHOLE = re.compile(r"Model loading took .* and ([\d.]+) seconds|Load weight end. elapsed=([\d.]+)")
# Each measure, the times that it compares, and the most that their ratio may be.
MEASURES = [
    ("loading from a peer, against the engine's own loader", "peer", "stock", 1),
    ("the same, with building the model", "peer, whole", "stock, whole", None),
    ("against a bare `pull`", "peer", "pull", 1.3),
    ("against one into huge pages", "peer", "huge", None),
    ("the pause of an update, against one copy", "pause", "copy", 1.5),
]
MODELS = {"llama": "2.06 GB Llama", "smollm2": "SmolLM2 (269 MB)"}


def save_llama(folder):
    """2.06 GB in 291 tensors, as in the other benchmarks."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4960, "num_hidden_layers": 32}
    config = LlamaConfig(vocab_size=32000, num_attention_heads=12, num_key_value_heads=4, **sizes)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.normal_(std=0.02) if parameter.ndim > 1 else parameter.data.fill_(1)
    model.save_pretrained(folder)
    return folder


@contextmanager
def engine(kind, folder, server=None):
    env, flags = {"OMP_NUM_THREADS": None, "WEIGHTWIRE_SERVER": server}, []
    env["PYTHONPATH"] = HERE / "timer"
    if server and kind == "vllm":
        flags = ["--weight-transfer-config", '{"backend": "weightwire"}']
    options = {"load_format": server and "weightwire", "dtype": "bfloat16"}
    started = servers.start(kind, folder, env=env, flags=flags, **options)
    try:
        yield started.ready()
    finally:
        started.kill()


def rank_of(replica):
    return fleet.status(replica.url, api_key=replica.api_key)[0].ranks[0]


def whole_seconds(replica):
    (warming,) = re.findall(r"Warming took (\S+) s", replica.log)
    return float("".join(WHOLE.findall(replica.log)[0])) - float(warming)


def worker(name):
    return Worker(f"benchmarks.engines.ends:{name}", env={"PYTHONPATH": str(HERE.parents[1])})


def measure(kind, folder, rounds):
    times = defaultdict(list)
    with ExitStack() as stack:
        server = stack.enter_context(ww.serve()).address
        source = stack.enter_context(engine(kind, folder, server))
        eventually(lambda: rank_of(source)["offers"])
        client, rank = stack.enter_context(ww.connect(server)), rank_of(source)
        name = rank["model"], rank["version"]
        tensors = dict(client.describe(*name).tensors)
        (trainer := stack.enter_context(worker("Trainer"))).call("start", server, str(folder))
        for number in range(rounds):
            note(f"{kind}: round {number + 1} of {rounds}")
            with engine(kind, folder) as stock:
                times["stock"].append(sum(map(float, re.findall(r"spent (\S+) s", stock.log))))
                times["stock, whole"].append(whole_seconds(stock))
                expected = stock.tokens(PROMPT)
            for case in ("pull", "huge"):
                with worker("Reader") as reader:
                    times[case].append(reader.call("pull", server, *name, tensors, case == "huge"))
            with engine(kind, folder, server) as replica:
                load = rank_of(replica)["load"]
                assert {each["transport"] for each in load["sources"]} == {"local"}, load
                assert replica.tokens(PROMPT) == expected
                times["peer"].append(load["seconds"])
                times["peer, whole"].append(whole_seconds(replica))
                for step in range(UPDATES_PER_ROUND):
                    trainer.call("step", "policy", version := f"{number}.{step}")
                    (report,) = fleet.update(
                        replica.url, "policy", version, api_key=replica.api_key
                    )
                    times["pause"].append(report.paused_seconds)
                    assert (replica.tokens(PROMPT) == expected) == bool(step % 2)
                    times["copy"].append(trainer.call("copy"))
    return {case: statistics.median(seconds) for case, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", choices=servers.ENGINES, action="append")
    parser.add_argument("--model", choices=MODELS, action="append")
    arguments = parser.parse_args()
    os.environ.update(UCX_NET_DEVICES="lo")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.model or MODELS:
            folder = Path(save_llama(scratch) if model == "llama" else download.smollm2())
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            os.environ["BENCH_WARM_BYTES"] = str(5 * size // 2)
            for kind in arguments.engine or servers.ENGINES:
                took = measure(kind, folder, arguments.rounds)
                rows += rows_of(f"{kind}, {MODELS[model]}", took)
    say_rows(rows)


def rows_of(about, took):
    for measure, ours, theirs, target in MEASURES:
        times, ratio = (f"{took[case]:.3f} s" for case in (ours, theirs)), took[ours] / took[theirs]
        yield row(f"{about}: {measure}", *times, ratio, target and MOST, target)


if __name__ == "__main__":
    main()
